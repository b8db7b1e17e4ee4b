"""The process that workers are forked from, and the watchdog above it."""
