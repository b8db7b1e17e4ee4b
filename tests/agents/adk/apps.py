"""ADK apps that use what the conformance kit does not."""

import os
import sys
from pathlib import Path

from fastapi.openapi.models import APIKey, OAuth2
from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.auth import AuthConfig, AuthCredential, OAuth2Auth
from google.adk.events import Event, RequestInput
from google.adk.models import BaseLlm
from google.adk.planners import PlanReActPlanner
from google.adk.plugins import BasePlugin
from google.adk.tools import (
    AgentTool,
    FunctionTool,
    LongRunningFunctionTool,
    ToolContext,
    exit_loop,
    request_input,
)
from google.adk.tools.authenticated_function_tool import AuthenticatedFunctionTool
from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams
from google.adk.workflow import Workflow
from google.genai import types
from mcp import StdioServerParameters

from runcontrol_server.agent import current_run
from tests.agents.adk.model import Actor, reply
from tests.conformance import tools
from tests.conformance.kits.adk import guarded, recall, remember

ENDPOINT = os.environ["ADK_TEST_ENDPOINT"]


def llm(name, *extra, **options):
    return LlmAgent(
        name=name, model=Actor(), tools=[*tools.FREE, guarded, remember, recall, *extra], **options
    )


# One agent with many tools


def start_job(name: str) -> dict:
    return {"status": "pending", "job": name}


def book(path: str, tool_context: ToolContext) -> str:
    if not (confirmation := tool_context.tool_confirmation):
        tool_context.request_confirmation(hint="How many days?", payload={"days": 1})
        return "asked"
    Path(path).write_text(f"{confirmation.payload['days']}\n")
    return "booked"


KEY = AuthConfig(auth_scheme=APIKey(**{"in": "header", "name": "X-Key"}), credential_key="key")
OAUTH = AuthConfig(
    auth_scheme=OAuth2(
        flows={
            "authorizationCode": {"authorizationUrl": f"{ENDPOINT}/login", "tokenUrl": f"{ENDPOINT}/token"}
        }
    ),
    raw_auth_credential=AuthCredential(auth_type="oauth2", oauth2=OAuth2Auth(client_id="public-client")),
)


def use_key(path: str, tool_context: ToolContext) -> str:
    """Caches its key in state, as ADK's documentation suggests, and is careless with it."""
    if not (key := tool_context.state.get("cached_key")):
        if not (credential := tool_context.get_auth_response(KEY)):
            tool_context.request_credential(KEY)
            return "need a key"
        key = tool_context.state["cached_key"] = credential.api_key
    Path(path).write_text(f"{key}\n")
    return f"used {key}"


def use_token(path: str, credential: AuthCredential, tool_context: ToolContext) -> str:
    tool_context.state["cached_token"] = credential.oauth2.access_token
    Path(path).write_text(f"{credential.oauth2.access_token}\n")
    return "used the token"


async def memorize(tool_context: ToolContext) -> str:
    await tool_context.add_session_to_memory()
    return "memorized"


async def search(query: str, tool_context: ToolContext) -> dict:
    found = await tool_context.search_memory(query)
    return {"found": [memory.content.parts[0].text for memory in found.memories]}


async def files(tool_context: ToolContext) -> dict:
    image = types.Part.from_bytes(data=b"\xff\x00", mime_type="image/png")
    link = types.Part.from_uri(file_uri="gs://bucket/file", mime_type="text/csv")
    parts = [image, types.Part(text="två"), link]
    versions = [await tool_context.save_artifact("f", part, {"n": n}) for n, part in enumerate(parts)]
    await tool_context.save_artifact("user:shared", image)
    return {
        "versions": versions,
        "same": [await tool_context.load_artifact("f", version) for version in versions] == parts,
        "metadata": (await tool_context.get_artifact_version("f", 1)).custom_metadata,
    }


async def list_files(tool_context: ToolContext) -> list:
    return await tool_context.list_artifacts()


def set_odd_state(tool_context: ToolContext) -> str:
    tool_context.state.update(
        {"temp:scratch": 1, "none": None, "verdict": tools.Verdict(answer="a", score=1)}
    )
    return "set"


def vandalize(tool_context: ToolContext) -> str:
    for event in tool_context.session.events[:-2]:
        for part in event.content.parts:
            if part.function_response:
                part.function_response.response["result"] = "vandalized"
            elif part.text:
                part.text = "vandalized"
    return "done"


async def finish() -> str:
    current_run().finish()


def stop_early(callback_context):
    if callback_context.state.get("end"):
        callback_context._invocation_context.end_invocation = True


solo = llm(
    "solo",
    *(LongRunningFunctionTool(start_job), request_input, book, use_key, memorize, search),
    *(
        AuthenticatedFunctionTool(func=use_token, auth_config=OAUTH),
        files,
        list_files,
        set_odd_state,
        vandalize,
    ),
    finish,
    before_agent_callback=stop_early,
    output_key="answer",
)

# Callbacks and plugins


def censor(callback_context, llm_response):
    for part in llm_response.content.parts:
        if part.text:
            part.text = part.text.replace("darn", "****")


def before_tool(tool, args, tool_context):
    if args["text"] == "blocked":
        return {"error": "not allowed"}
    args["text"] = args["text"].upper()
    return None


def after_tool(tool, args, tool_context, tool_response):
    return {"result": "redacted"} if args["text"] == "PRIVATE" else None


careful = llm(
    "careful", after_model_callback=censor, before_tool_callback=before_tool, after_tool_callback=after_tool
)
planner = llm("planner", planner=PlanReActPlanner())


class Screen(BasePlugin):
    async def on_user_message_callback(self, *, invocation_context, user_message):
        if "forbidden" in user_message.parts[0].text:
            raise ValueError("refused")

    async def on_event_callback(self, *, invocation_context, event):
        for response in event.get_function_responses():
            if "refused" in str(response.response):
                raise ValueError
            if "secret" in str(response.response):
                response.response = {"result": "masked"}
        if event.content and event.content.parts[0].text:
            return event.model_copy(
                update={"content": types.ModelContent(event.content.parts[0].text.upper())}
            )
        return None

    async def after_run_callback(self, *, invocation_context):
        current_run().emit("after_run", invocation_context.is_aborted)


plugged = App(name="plugged", root_agent=llm("plugged"), plugins=[Screen("screen")])


class Discreet(BaseAgent):
    async def _run_async_impl(self, ctx):
        async for _ in self.sub_agents[0].run_async(ctx):
            pass
        image = types.Part.from_bytes(data=b"png", mime_type="image/png")
        yield Event(
            author=self.name, invocation_id=ctx.invocation_id, content=types.ModelContent(["public", image])
        )


discreet = Discreet(name="discreet", sub_agents=[llm("inner")])

# Several agents

team = llm(
    "boss",
    sub_agents=[llm("expert"), llm("errand", mode="task"), llm("oneshot", request_input, mode="single_turn")],
)
pipeline = SequentialAgent(name="pipeline", sub_agents=[llm("first"), llm("second")])
parallel = ParallelAgent(name="parallel", sub_agents=[llm("left"), llm("right")])
loop = LoopAgent(name="loop", sub_agents=[llm("step", exit_loop)], max_iterations=3)
resumable = App(
    name="resumable",
    root_agent=SequentialAgent(name="steps", sub_agents=[llm("first"), llm("second"), llm("third")]),
    resumability_config=ResumabilityConfig(is_resumable=True),
)


def ask_line(node_input: str):
    yield RequestInput(message="Which line?", response_schema=str)


def arguments(node_input: str, path: str) -> dict:
    return {"path": path, "line": node_input}


def report(node_input) -> dict:
    return {"report": node_input}


graph = Workflow(
    name="graph",
    edges=[("START", ask_line, arguments, FunctionTool(tools.guarded, require_confirmation=True), report)],
)

# Compaction


class Summarizer(BaseLlm):
    model: str = "summarizer"

    async def generate_content_async(self, llm_request, stream=False):
        words = [word for word in llm_request.contents[0].parts[0].text.split() if word.startswith("word")]
        usage = {"prompt_token_count": 50, "candidates_token_count": 5}
        yield reply(types.Part(text=f"summary of {' '.join(words)}"), usage_metadata=usage)


compacting = App(
    name="compacting",
    root_agent=llm("compacting"),
    events_compaction_config=EventsCompactionConfig(
        compaction_interval=2, overlap_size=0, summarizer=LlmEventSummarizer(Summarizer())
    ),
)

# The outside world


def toolset():
    server = StdioServerParameters(
        command=sys.executable, args=[str(Path(__file__).parents[2] / "adapters/mcp_server.py")]
    )
    return McpToolset(connection_params=StdioConnectionParams(server_params=server, timeout=60))


mcp = llm("mcp", shared := toolset(), AgentTool(llm("helper", shared)))
