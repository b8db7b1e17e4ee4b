"""What every edge shares."""
