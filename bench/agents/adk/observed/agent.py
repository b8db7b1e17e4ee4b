"""The same agent with a callback that sees each token, so that every token has to pass through ADK."""

from bench.agents.real.on_adk import agent

root_agent = agent.clone({"name": "observed", "after_model_callback": lambda **_: None})
