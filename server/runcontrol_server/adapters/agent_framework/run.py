"""Runs an agent on a session that the ledger keeps."""

from itertools import groupby
from typing import Any

from agent_framework import AgentMiddlewareLayer, AgentResponse, Message, SupportsAgentRun

from runcontrol_server.adapters.agent_framework import history, interrupts, middleware
from runcontrol_server.adapters.agent_framework.context import AgentCall, Hosting
from runcontrol_server.adapters.agent_framework.memory import Memory, recalled
from runcontrol_server.adapters.agent_framework.responses import finished, followed
from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.agent import AgentError, Run


async def run_agent(agent: SupportsAgentRun, hosting: Hosting) -> None:
    run, document = hosting.run, hosting.document
    replies = [await interrupts.reply(hosting, answer) for answer in run.answers]
    roles = groupby(replies, lambda reply: "tool" if reply.type == "function_result" else "user")
    inputs = [Message(role, list(contents)) for role, contents in roles] or [history.user_message(run.input)]
    memory = Memory(document, agent, agent.name or run.agent)
    missed = [history.user_message(input) for input in await Repair.of(document).missed()]
    memory.begin(inputs, await recalled(document), missed)
    interrupts.store_denials(hosting)
    tools: dict[str, Any] = {"tools": interrupts.client_tools(run)} if run.input.tools else {}
    try:
        response = await finished(start(hosting, agent, memory, inputs, stream=run.streams_tokens, **tools))
    finally:
        memory.store_state()
    for request in response.user_input_requests if response else []:
        interrupts.ask(hosting, request, memory.author)


def start(
    hosting: Hosting,
    agent: SupportsAgentRun,
    memory: Memory,
    inputs: list[Message],
    *,
    speaks: bool = True,
    gives_output: bool = True,
    **arguments: Any,
) -> Any:
    """`agent.run`, for a memory that has begun."""
    speaker = Speaker(hosting.run, memory.author, middleware.checks_responses(agent))
    agent_call = AgentCall(memory.author, speaker if speaks else None, memory)
    hosting.agent_calls[id(memory.session)] = agent_call
    if hosting.options:
        # The patch of `run` decides where the history is kept.
        arguments["options"] = {name: value for name, value in hosting.options.items() if name != "store"}
    if hosting.function_invocation_kwargs:
        own = arguments.get("function_invocation_kwargs") or {}
        arguments["function_invocation_kwargs"] = {**hosting.function_invocation_kwargs, **own}

    def end(response: AgentResponse[Any]) -> None:
        del hosting.agent_calls[id(memory.session)]
        # An agent without middleware is a remote one, and only its service has its history.
        memory.end(response, keeps_service=not isinstance(agent, AgentMiddlewareLayer))
        if gives_output and not response.user_input_requests:
            _give_output(hosting.run, response)

    def fail() -> None:
        # The error may be how a check refused the open message. Otherwise that stays, as cut off.
        if middleware.checks_replies(agent):
            speaker.withdraw()

    return followed(agent.run(inputs, session=memory.session, **arguments), agent_call.speaker, end, fail)


def _give_output(run: Run, response: AgentResponse[Any]) -> None:
    try:
        value = response.value
    except ValueError as error:
        raise AgentError("The agent's reply does not fit its response_format") from error
    if value is not None:
        run.set_output(value)
