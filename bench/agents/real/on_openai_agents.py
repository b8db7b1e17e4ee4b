from agents import Agent, function_tool

from bench.agents.real import look_up

agent = Agent(name="weather", model="gpt-4.1", tools=[function_tool(look_up)])
