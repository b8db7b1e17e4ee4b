"""Live calls. A line carries the frames, a connection holds the agent, and each exchange is a run."""
