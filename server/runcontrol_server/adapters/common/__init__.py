"""What the adapters of all frameworks share. Like them, it uses only the public agent API."""
