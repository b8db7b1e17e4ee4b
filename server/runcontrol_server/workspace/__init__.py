"""A session's folder on disk, and its snapshots in the ledger."""
