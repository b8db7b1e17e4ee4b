"""What replicas that share a ledger say to each other."""
