"""ADK's agents for the differential test, and its own way to run them."""

import json
import re
from contextlib import aclosing, suppress

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, RunConfig, SequentialAgent
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import App
from google.adk.apps.app import EventsCompactionConfig
from google.adk.events import Event, EventActions
from google.adk.models import FallbackModel, Gemini, LlmRequest, LlmResponse
from google.adk.models.anthropic_llm import AnthropicLlm
from google.adk.plugins import BasePlugin, ReflectAndRetryToolPlugin
from google.adk.runners import InMemoryRunner
from google.adk.tools import AgentTool, FunctionTool, ToolContext, exit_loop
from google.adk.workflow import Workflow
from google.genai import types
from pydantic import BaseModel

from tests.differential import Outcome, ran
from tests.providers import MODELS

# ADK sums no usage, and its events lack that of private calls. So the models note what they were told.
_used = []


class Noting:
    async def generate_content_async(self, llm_request, stream=False):
        async with aclosing(super().generate_content_async(llm_request, stream)) as responses:
            async for response in responses:
                if not response.partial and (usage := response.usage_metadata):
                    _used.append(
                        (usage.prompt_token_count, usage.total_token_count - usage.prompt_token_count)
                    )
                yield response


class NotingGemini(Noting, Gemini):
    pass


class NotingClaude(Noting, AnthropicLlm):
    pass


GEMINI, CLAUDE = NotingGemini(model=MODELS["gemini"]), NotingClaude(model=MODELS["anthropic"])


async def drive(agent, turns, state, stream):
    runner = InMemoryRunner(app=agent if isinstance(agent, App) else App(name="app", root_agent=agent))
    where = {"app_name": runner.app_name, "user_id": "user", "session_id": "session"}
    await runner.session_service.create_session(**where, state=state)
    config = RunConfig(streaming_mode=StreamingMode.SSE if stream else StreamingMode.NONE)
    waiting = []
    for turn in turns:
        _used.clear()
        message = types.UserContent(
            turn if isinstance(turn, str) else [_answer(call, turn) for call in waiting]
        )
        events, status = [], "completed"
        try:
            async for event in runner.run_async(
                user_id="user", session_id="session", new_message=message, run_config=config
            ):
                events += [] if event.partial else [event]
        except ValueError:
            status = "failed"
        calls = (call for event in events for call in event.get_function_calls())
        waiting = [call for call in calls if call.name == "adk_request_confirmation"]
        text = "\n\n".join(filter(None, map(_text, events)))
        outputs = [event.output for event in events if event.output is not None]
        if getattr(agent, "output_schema", None) and status == "completed":
            outputs = [json.loads(text)]
        yield Outcome(
            text,
            outputs[-1] if outputs else None,
            (await runner.session_service.get_session(**where)).state,
            (sum(given for given, _ in _used), sum(made for _, made in _used)),
            "input_required" if waiting else status,
        )


def _answer(call, turn):
    response = {"confirmed": turn["approved"]}
    return types.Part(function_response=types.FunctionResponse(id=call.id, name=call.name, response=response))


def _text(response):
    parts = (response.content and response.content.parts) or ()
    return "".join(part.text for part in parts if part.text and not part.thought)


def add(fruit: str, tool_context: ToolContext) -> dict:
    """Puts fruit in the cart."""
    ran("add", fruit=fruit)
    if fruit == "stone":
        raise ValueError("That is no fruit.")
    tool_context.state[fruit] = tool_context.state.get(fruit, 0) + 1
    return {"count": tool_context.state[fruit]}


def pay(dollars: int) -> str:
    """Pays."""
    ran("pay", dollars=dollars)
    return "paid"


def shop(name="shop", model=GEMINI, tools=(), **options):
    return LlmAgent(name=name, model=model, tools=[add, *tools], **options)


on_claude = shop(model=CLAUDE, tools=[FunctionTool(pay, require_confirmation=True)], output_key="answer")

# Callbacks


async def note_committed_state(callback_context, **_):
    context = callback_context._invocation_context
    callback_context.state["calls"] = callback_context.state.get("calls", 0) + 1
    stored = await context.session_service.get_session(
        app_name=context.app_name, user_id=context.user_id, session_id=context.session.id
    )
    ran("callback", live=callback_context.state["calls"], stored=stored.state, events=len(stored.events))


stateful = shop(
    instruction="There have been {calls} callbacks.",
    **{
        f"{when}_{what}_callback": note_committed_state
        for when in ("before", "after")
        for what in ("agent", "model")
    },
)


async def guard_input(callback_context, llm_request):
    question = types.UserContent(f"Is this safe? {_text(LlmResponse(content=callback_context.user_content))}")
    async for verdict in CLAUDE.generate_content_async(LlmRequest(model=CLAUDE.model, contents=[question])):
        if _text(verdict) == "unsafe":
            return LlmResponse(content=types.ModelContent("I cannot help."))
    return None


def mask(callback_context, llm_response):
    if re.search(r"\d{4}", text := _text(llm_response)):
        return LlmResponse(content=types.ModelContent(re.sub(r"\d{4}", "****", text)))
    return None


def lower_case(tool, args, tool_context):
    args["fruit"] = args["fruit"].lower()


guarded = shop(
    before_model_callback=guard_input,
    after_model_callback=mask,
    before_tool_callback=lower_case,
    after_tool_callback=lambda tool_response, **_: {**tool_response, "checked": True},
    after_agent_callback=lambda callback_context: types.ModelContent("Anything else?"),
)


class Shout(BasePlugin):
    async def on_user_message_callback(self, *, invocation_context, user_message):
        return types.UserContent(user_message.parts[0].text.upper())

    async def after_run_callback(self, *, invocation_context):
        ran("after_run")


plugged = App(name="plugged", root_agent=shop(), plugins=[Shout("shout"), ReflectAndRetryToolPlugin()])

# Failures


class Verdict(BaseModel):
    score: int


judge = LlmAgent(name="judge", model=GEMINI, output_schema=Verdict, output_key="verdict")
fallback = shop(
    model=FallbackModel(models=[GEMINI, CLAUDE]),
    on_model_error_callback=lambda **_: LlmResponse(content=types.ModelContent("Try later.")),
)


class Rescue(BaseAgent):
    async def _run_async_impl(self, ctx):
        for agent in self.sub_agents:
            with suppress(Exception):
                async for event in agent.run_async(ctx):
                    yield event
                yield Event(author=self.name, actions=EventActions(state_delta={"by": agent.name}))
                return


rescue = Rescue(name="rescue", sub_agents=[shop("first"), shop("second")])

# Several agents

team = shop("boss", tools=[AgentTool(shop("clerk", output_key="note"))], sub_agents=[shop("expert")])
refine = SequentialAgent(
    name="refine",
    sub_agents=[
        shop("writer", output_key="draft"),
        LoopAgent(name="loop", sub_agents=[shop("critic", tools=[exit_loop], instruction="Judge {draft}.")]),
    ],
)


def count_words(node_input: str) -> dict:
    ran("count_words", text=node_input)
    return {"words": len(node_input.split())}


graph = Workflow(name="graph", edges=[("START", shop(), count_words)])
compacting = App(
    name="compacting",
    root_agent=shop(),
    events_compaction_config=EventsCompactionConfig(compaction_interval=2, overlap_size=0),
)
