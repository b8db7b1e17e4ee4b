"""The server's side of the workers: it starts them, places runs on them, and ends them."""
