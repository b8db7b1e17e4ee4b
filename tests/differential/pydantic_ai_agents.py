"""Pydantic AI's agents for the differential test, and its own way to run them."""

import os

from pydantic import BaseModel
from pydantic_ai import Agent, RunContext
from pydantic_ai.ui import StateDeps
from pydantic_core import to_jsonable_python

from tests.differential import Outcome, ran
from tests.providers import MODELS


async def drive(agent, turns, state, stream):
    async def read_events(_, events):
        async for _ in events:
            pass

    history, deps = [], StateDeps(state)
    for turn in turns:
        handler = read_events if stream else None
        result = await agent.run(turn, message_history=history, deps=deps, event_stream_handler=handler)
        history = result.all_messages()
        answer = {"text" if isinstance(result.output, str) else "output": to_jsonable_python(result.output)}
        usage = result.usage.input_tokens, result.usage.output_tokens
        yield Outcome(**answer, state=dict(deps.state), usage=usage)


shop = Agent(f"anthropic:{MODELS['anthropic']}", instructions="Sell fruit.", deps_type=StateDeps[dict])


@shop.tool
def add_to_cart(ctx: RunContext[StateDeps[dict]], fruit: str, count: int) -> str:
    """Puts fruit in the cart."""
    ran("add_to_cart", fruit=fruit, count=count)
    ctx.deps.state[fruit] = ctx.deps.state.get(fruit, 0) + count
    return f"{ctx.deps.state[fruit]} in the cart"


class Verdict(BaseModel):
    score: int


judge = Agent(f"openai-chat:{MODELS['chat']}", output_type=Verdict)

# The two sides are different processes, so this agent's requests differ.
inconstant = Agent(f"openai-chat:{MODELS['chat']}", instructions=lambda: f"You are process {os.getpid()}.")
