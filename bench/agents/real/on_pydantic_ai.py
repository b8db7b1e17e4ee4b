from pydantic_ai import Agent

from bench.agents.real import look_up

agent = Agent("openai:gpt-4.1", tools=[look_up])
