"""LangGraph's long-term memory: the ledger's store, and what becomes of those that a graph brings."""
