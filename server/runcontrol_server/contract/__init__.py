"""What all parts agree on: errors, limits, settings, JSON, and the reports of a run."""
