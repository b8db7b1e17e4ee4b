"""A root that is no LlmAgent, which ADK runs by other code."""

from google.adk.agents import LlmAgent, ParallelAgent, SequentialAgent

writer = LlmAgent(name="writer", model="gemini-2.5-flash", output_key="draft")
critic = LlmAgent(name="critic", model="gemini-2.5-flash", instruction="Judge: {draft}")
root_agent = SequentialAgent(
    name="team", sub_agents=[writer, ParallelAgent(name="panel", sub_agents=[critic])]
)
