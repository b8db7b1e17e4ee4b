"""An agent that hands a task to one that talks with the user."""

from google.adk.agents import LlmAgent

errand = LlmAgent(name="errand", model="gemini-2.5-flash", mode="task")
root_agent = LlmAgent(name="desk", model="gemini-2.5-flash", sub_agents=[errand])
