"""The databases that a server keeps its ledger in. Each implements `ledger.database.Database`."""
