"""A workflow that asks for input."""

from google.adk import Event, Workflow
from google.adk.agents import LlmAgent
from google.adk.events import RequestInput


def ask(node_input):
    yield RequestInput(message="Which city?", payload={"asked_by": "ask"})


def keep(node_input):
    return Event(output={"city_name": node_input}, state={"city": node_input})


guide = LlmAgent(name="guide", model="gemini-2.5-flash")
root_agent = Workflow(name="flow", edges=[("START", ask, keep, guide)])
