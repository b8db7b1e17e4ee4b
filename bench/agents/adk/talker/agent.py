from google.adk.agents import LlmAgent

root_agent = LlmAgent(name="talker", model="gemini-3.1-flash-live-preview", instruction="Talk.")
