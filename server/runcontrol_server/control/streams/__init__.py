"""What takes durable events to their readers, and knows which runs still have one."""
