"""A workflow that asks a question, and then for an approval."""

from google.adk.agents import LlmAgent
from google.adk.events import RequestInput
from google.adk.tools import FunctionTool
from google.adk.workflow import Workflow


def ask():
    yield RequestInput(message="How much?", response_schema=int)


def arguments(node_input: int) -> dict:
    return {"amount": node_input}


def refund(amount: int) -> dict:
    return {"refunded": amount}


clerk, reporter = (LlmAgent(name=name, model="gemini-2.5-flash") for name in ("clerk", "reporter"))
gated = FunctionTool(refund, require_confirmation=True)
root_agent = Workflow(name="flow", edges=[("START", clerk, ask, arguments, gated, reporter)])
