"""What `runcontrol ledger` does: work on a whole ledger, with or without servers running."""
