"""Apps of many steps, on real clients. Each piece of their code notes in a file that it has run."""

import os

from google.adk.agents import BaseAgent, Context, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event, EventActions, RequestInput
from google.adk.plugins import BasePlugin
from google.adk.tools import AgentTool, FunctionTool, LongRunningFunctionTool, exit_loop
from google.adk.workflow import JoinNode, Workflow, node
from google.genai import types

from runcontrol_server.agent import current_run, read_only, replayable
from tests.conformance import tools
from tests.conformance.kits.adk import CLIENTS
from tests.providers import PNG


def did(what, suffix=""):
    with open(current_run().input.settings["trace"] + suffix, "a") as file:
        file.write(f"{what}\n")


def count(context, key):
    context.state[key] = context.state.get(key, 0) + 1
    did(f"{key} {context.state[key]}")
    return context.state[key]


async def work(label: str, tool_context: Context) -> dict:
    return {label: count(tool_context, label)}


def llm(name, *extra, on="gemini", **options):
    def instruction(context):
        did(os.getpid(), ".pid")
        return f"<{name}> {context.state.get('draft')} {context.state.get('temp:mood')}"

    return LlmAgent(name=name, model=CLIENTS[on], instruction=instruction, tools=[work, *extra], **options)


def counting(key):
    def callback(callback_context, **_):
        count(callback_context, key)

    return callback


def set_mood(callback_context):
    did("mood")
    callback_context.state["temp:mood"] = "calm"


def without_a_trace(callback_context):
    did("silent callback")


sequence = SequentialAgent(
    name="sequence",
    before_agent_callback=set_mood,
    sub_agents=[
        llm("writer", output_key="draft", before_model_callback=counting("asked"), on="anthropic"),
        LoopAgent(name="twice", max_iterations=2, sub_agents=[llm("editor", on="responses")]),
        LoopAgent(name="until", max_iterations=5, sub_agents=[llm("critic", exit_loop)]),
        ParallelAgent(name="both", sub_agents=[llm("left"), llm("aside")]),
        llm("judge", output_schema=tools.Verdict, before_agent_callback=without_a_trace),
    ],
)


class Masking(BasePlugin):
    async def on_user_message_callback(self, *, invocation_context, user_message):
        if invocation_context.session.id == current_run().session_id:
            did("screened")
        return types.UserContent(user_message.parts[0].text + "!")

    async def on_event_callback(self, *, invocation_context, event):
        for part in (event.content and event.content.parts) or ():
            if part.text and not event.partial:
                part.text += "*"


delegation = App(
    name="delegation",
    plugins=[Masking("masking")],
    root_agent=llm(
        "boss",
        AgentTool(llm("clerk", output_key="draft")),
        sub_agents=[llm("oneshot", mode="single_turn"), llm("errand", mode="task"), llm("expert")],
    ),
)


def prepare(ctx: Context):
    count(ctx, "prepared")


def keeps_quiet():
    did("quiet node")


def decide(ctx: Context):
    ctx.route = "again" if count(ctx, "rounds") < 2 else "on"
    return {"label": "tool node"}


@node(rerun_on_resume=True)
async def gather(ctx: Context):
    ctx.state["gathered"] = ctx.state.get("gathered", 0) + 1
    yield Event(message="Gathering.")
    answers = []
    while ctx.state.get("rounds") < 4:
        await ctx.run_node(decide)
        answers.append(await ctx.run_node(llm("asked"), "Say."))
    yield {"answers": answers}


flow = Workflow(
    name="flow",
    edges=[
        ("START", prepare, keeps_quiet, llm("worker"), decide),
        (decide, {"again": keeps_quiet, "on": (tool_node := node(FunctionTool(work)))}),
        (tool_node, (gather, llm("aside")), JoinNode(name="join")),
    ],
)


def question():
    yield RequestInput(message="Which?")
    if not current_run().attempts:
        os._exit(1)


def repeat(node_input):
    return node_input


questioning = Workflow(name="questioning", edges=[("START", question, repeat)])


class Checker(BaseAgent):
    async def _run_async_impl(self, ctx):
        did("checked")
        ctx.session.state["draft"] = "unofficial"
        enough = ctx.session.state["edit"] == 2
        yield Event(author=self.name, invocation_id=ctx.invocation_id, actions=EventActions(escalate=enough))


class Director(BaseAgent):
    @replayable
    async def _run_async_impl(self, ctx):
        while (takes := ctx.session.state.get("takes", 0)) < 2:
            yield Event(
                author=self.name, branch=ctx.branch, message=f"Take {takes}.", state={"takes": takes + 1}
            )
            async for event in self.sub_agents[0].run_async(ctx):
                yield event


custom = App(
    name="custom",
    resumability_config=ResumabilityConfig(is_resumable=True),
    root_agent=SequentialAgent(
        name="custom",
        sub_agents=[
            LoopAgent(name="until", sub_agents=[llm("editor"), Checker(name="checker")]),
            ParallelAgent(
                name="both", sub_agents=[llm("aside"), Director(name="director", sub_agents=[llm("actor")])]
            ),
        ],
    ),
)


class Charging(BaseAgent):
    async def _run_async_impl(self, ctx):
        did("charged")
        async for event in self.sub_agents[0].run_async(ctx):
            yield event


class Fickle(BaseAgent):
    @replayable
    async def _run_async_impl(self, ctx):
        if not current_run().attempts:
            async for event in self.sub_agents[0].run_async(ctx):
                yield event


charging = SequentialAgent(name="charging", sub_agents=[Charging(name="till", sub_agents=[llm("writer")])])
fickle = Fickle(name="fickle", sub_agents=[llm("writer")])


async def wrap_up(tool_context: Context) -> dict:
    """It has every kind of action that a tool can have."""
    count(tool_context, "wrapped")
    await tool_context.save_artifact("report", types.Part(text="all well"))
    await tool_context.add_session_to_memory()
    tool_context.actions.transfer_to_agent = "expert"
    tool_context.actions.escalate = True
    return {"image": types.Part.from_bytes(data=PNG, mime_type="image/png")}


async def memories(query: str, tool_context: Context) -> list[str]:
    found = (await tool_context.search_memory(query)).memories
    return [memory.content.parts[0].text for memory in found]


def start_job() -> dict:
    did("job")
    return {"status": "pending"}


acting = LoopAgent(
    name="acting",
    max_iterations=2,
    sub_agents=[
        llm(
            "boss",
            *(wrap_up, memories, read_only(FunctionTool(tools.wait_for_file))),
            sub_agents=[llm("expert")],
        )
    ],
)
asking = ParallelAgent(
    name="asking",
    sub_agents=[
        llm("left", LongRunningFunctionTool(start_job)),
        llm("right", FunctionTool(tools.guarded, require_confirmation=True)),
    ],
)
