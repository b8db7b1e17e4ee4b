from bench.agents.real.on_adk import agent as root_agent  # noqa: F401
