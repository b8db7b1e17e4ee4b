from google.adk.agents import LlmAgent

from bench.agents.real import look_up

agent = LlmAgent(name="weather", model="gemini-2.5-flash", tools=[look_up])
