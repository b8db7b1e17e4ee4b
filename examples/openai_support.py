"""An OpenAI Agents SDK agent that hands off, and asks before a refund. It needs no API key.

runcontrol serve examples/openai_support.py:agent
runcontrol chat    # Try "refund order 17".
"""

from uuid import uuid4

from agents import Agent, Model, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

set_tracing_disabled(True)


class StandIn(Model):
    """Replace `model=StandIn()` with the name of a real model."""

    async def get_response(self, system_instructions, input, *args, **options):
        return await self._script(input, system_instructions).get_response(None, input, *args, **options)

    def stream_response(self, system_instructions, input, *args, **options):
        return self._script(input, system_instructions).stream_response(None, input, *args, **options)

    def _script(self, input, instructions):
        request = next(str(item["content"]) for item in reversed(input) if item.get("role") == "user")
        result, id = input[-1].get("output", ""), uuid4().hex
        if "refund" not in request:
            reply = assistant_message('Try "refund order 17".', item_id=id)
        elif instructions == agent.instructions:
            reply = function_call("transfer_to_billing", {}, call_id=id)
        elif not result or "billing" in result:
            reply = function_call("refund", {"order": request.split()[-1]}, call_id=id)
        else:
            reply = assistant_message(result, item_id=id)
        return ScriptedModel([[reply]])


@function_tool(needs_approval=True)
def refund(order: str) -> str:
    """Pays an order back."""
    return f"Refunded order {order}."


billing = Agent("billing", instructions="Handle refunds.", model=StandIn(), tools=[refund])
agent = Agent("triage", instructions="Find who can help.", model=StandIn(), handoffs=[billing])
