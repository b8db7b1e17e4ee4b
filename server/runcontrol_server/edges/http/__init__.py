"""What the edges that speak HTTP share: checks on every request, the caller, and errors as responses."""
