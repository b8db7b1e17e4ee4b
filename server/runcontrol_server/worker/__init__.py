"""The inside of a worker, and the messages between it and the server."""
