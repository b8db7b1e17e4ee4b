from agent_framework import Agent
from agent_framework.openai import OpenAIChatClient

from bench.agents.real import look_up

agent = Agent(client=OpenAIChatClient(model="gpt-4.1"), name="weather", tools=[look_up])
