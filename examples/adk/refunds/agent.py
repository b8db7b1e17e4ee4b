"""An ADK agent with state, and a tool that needs approval and can be taken back."""

import re

from google.adk.agents import Agent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types

from runcontrol_server.agent import current_run

# ADK logs a warning for each reply that has no usage.
NO_TOKENS = types.GenerateContentResponseUsageMetadata(prompt_token_count=0, candidates_token_count=0)


def cancel_payment(payment_id: str) -> None:
    """Pretends to call a payment off. A real one must do no harm if it was never made or is gone."""
    print(f"Cancelled the payment {payment_id}")


def refund(dollars: int, tool_context: ToolContext) -> dict:
    """Pretends to pay a customer back."""
    # A rewind puts the state back by itself, but not the money. Storing this first leaves no gap for a stop.
    current_run().on_rewind(cancel_payment, payment_id=tool_context.function_call_id)
    total = tool_context.state["refunded"] = tool_context.state.get("refunded", 0) + dollars
    return {"dollars": dollars, "total": total}


class OfflineModel(BaseLlm):
    """Calls the tool with the first number in the message."""

    model: str = "offline"

    async def generate_content_async(self, llm_request, stream=False):
        last = llm_request.contents[-1].parts[-1]
        if last.function_response and "total" in last.function_response.response:
            reply = "Refunded ${dollars}, which makes ${total} in all.".format(
                **last.function_response.response
            )
        elif last.function_response:
            reply = "Nothing was refunded."
        elif number := re.search(r"\d{1,9}", last.text or ""):
            reply = types.Part.from_function_call(name="refund", args={"dollars": int(number[0])})
        else:
            reply = 'Say how much to refund, as in "refund 20".'
        yield LlmResponse(content=types.ModelContent(reply), usage_metadata=NO_TOKENS)


root_agent = Agent(
    name="refunds",
    description='Asks for approval before it pretends to pay. Say "refund 20".',
    model=OfflineModel(),
    instruction="Refund what the user asks for.",
    tools=[FunctionTool(refund, require_confirmation=True)],
)
