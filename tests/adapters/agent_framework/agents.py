"""The agents of the tests beside this file."""

import os
import sys
from pathlib import Path

from agent_framework import (
    Agent,
    AgentResponse,
    AgentResponseUpdate,
    BaseAgent,
    BaseChatClient,
    ChatMiddlewareLayer,
    ChatResponse,
    CompactionProvider,
    Content,
    ContextProvider,
    FunctionInvocationContext,
    FunctionInvocationLayer,
    HistoryProvider,
    InMemoryHistoryProvider,
    MCPStdioTool,
    Message,
    MiddlewareTermination,
    ResponseStream,
    SlidingWindowStrategy,
    ToolApprovalMiddleware,
    agent_middleware,
    chat_middleware,
    function_middleware,
)
from agent_framework.exceptions import UserInputRequiredException

from runcontrol_server.adapters.agent_framework import host
from tests.conformance import script, tools
from tests.conformance.kits.agent_framework import PROVIDERS, client, guarded
from tests.providers import PNG

model = client("responses")

server = MCPStdioTool("own", sys.executable, args=[str(Path(__file__).parents[1] / "mcp_server.py")])
connected = Agent(model, tools=[server])
hints = MCPStdioTool("hints", sys.executable, args=[str(Path(__file__).parents[1] / "hinting_mcp_server.py")])
hinted = Agent(model, tools=[hints])


@agent_middleware
async def hide_text(context, call_next):
    def hide(update):
        for content in update.contents:
            content.text = content.text and content.text.replace("secret", "***")
        return update

    context.stream_update_transforms.append(hide)
    await call_next()


@function_middleware
async def hide_result(context, call_next):
    await call_next()
    context.result = "hidden"


class Counter(ContextProvider):
    async def before_run(self, *, agent, session, context, state):
        state["turns"] = state.get("turns", 0) + 1
        context.extend_messages(self, [Message("assistant", [f"turn {state['turns']}"])])


class Elsewhere(HistoryProvider):
    async def get_messages(self, session_id, **_):
        return [Message("assistant", ["from another store"])]

    async def save_messages(self, session_id, messages, **_):
        raise RuntimeError("the ledger is the only store")


layered = Agent(
    model,
    tools=tools.FREE,
    middleware=[hide_text, hide_result],
    context_providers=[Elsewhere("elsewhere"), Counter("counter")],
)


@agent_middleware
async def screen(context, call_next):
    match context.messages[-1].text:
        case "answer":
            context.result = AgentResponse(messages=[Message("assistant", ["No."])])
            return
        case "terminate":
            raise MiddlewareTermination
        case "raise":
            raise ValueError
        case "hang":
            await script.hang()
    context.messages = [
        Message("user", [message.text.replace("secret", "***")]) for message in context.messages
    ]
    await call_next()


@chat_middleware
async def screen_prompt(context, call_next):
    match context.messages[-1].text:
        case "answer in chat":
            raise MiddlewareTermination(result=ChatResponse(messages=[Message("assistant", ["Never."])]))
        case "raise in chat":
            raise ValueError
    await call_next()


screened = Agent(model, middleware=[screen, screen_prompt])


async def photo() -> Content:
    return Content.from_data(PNG, "image/png")


camera = Agent(model, tools=[photo, tools.hang])
one_by_one = Agent(model, tools=[guarded], middleware=[ToolApprovalMiddleware()])
compacting = Agent(
    model,
    context_providers=[
        InMemoryHistoryProvider(skip_excluded=True),
        CompactionProvider(after_strategy=SlidingWindowStrategy(keep_last_groups=2)),
    ],
)


class Custom(BaseAgent):
    def run(self, messages, *, stream, session):
        async def updates():
            session.state["turns"] = session.state.get("turns", 0) + 1
            yield AgentResponseUpdate(contents=[Content.from_text(messages[0].text.upper())])

        return ResponseStream(updates(), finalizer=AgentResponse.from_updates)


custom = Custom()


async def odd_text(kind: str) -> str:
    return {"file name": os.fsdecode(b"report-\xe9.txt"), "half an emoji": "\ud83d", "blank": "\n"}[kind]


async def worker_pid() -> str:
    return str(os.getpid())


async def setting(key: str, context: FunctionInvocationContext) -> str:
    return tools.found(context.kwargs.get(key))


on_responses, on_chat, on_anthropic, on_gemini = (
    Agent(client(provider), tools=[guarded, tools.echo, odd_text, worker_pid, setting])
    for provider in PROVIDERS
)
hosted = host(
    on_responses,
    options=lambda run: {"model": run.input.settings["model"], "store": True},
    function_invocation_kwargs=lambda run: {"session_id": run.session_id},
)
delegating = Agent(model, tools=[Agent(model, name="clerk", tools=[guarded]).as_tool()])


@agent_middleware
async def mask(context, call_next):
    def masked(response):
        if "forbidden" in response.text:
            raise ValueError
        texts = [message.text.replace("4111 1111", "****") for message in response.messages if message.text]
        return AgentResponse(messages=[Message("assistant", [text]) for text in texts])

    context.stream_result_transforms.append(masked)
    await call_next()
    if not context.stream:
        context.result = masked(context.result)


masking = Agent(model, tools=[tools.echo], middleware=[mask])


@chat_middleware
async def replace_reply(context, call_next):
    await call_next()
    context.result = ChatResponse(messages=[Message("assistant", ["Masked."])])


class Masks(ContextProvider):
    async def before_run(self, *, agent, session, context, state):
        context.extend_middleware(self.source_id, [replace_reply])


provided = Agent(model, context_providers=[Masks("masks")])


class Wrapper(FunctionInvocationLayer, ChatMiddlewareLayer, BaseChatClient):
    def _inner_get_response(self, *, messages, stream, options, **_):
        return model.get_response(messages, stream=stream, options=options)


wrapping_client = Agent(Wrapper())


async def needs_consent() -> str:
    raise UserInputRequiredException([Content.from_oauth_consent_request("https://login.example/consent")])


consenting = Agent(model, tools=[needs_consent])


class Reviews(ContextProvider):
    async def after_run(self, *, agent, session, context, state):
        if "forbidden" in context.response.text:
            raise ValueError


refusing = Agent(model, context_providers=[Reviews("reviews")])
