"""`runcontrol ledger import-adk`. Unlike the server, it imports ADK."""
