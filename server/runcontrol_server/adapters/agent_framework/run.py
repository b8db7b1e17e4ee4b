"""Runs an agent on a session that the ledger keeps."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

from agent_framework import AgentMiddlewareLayer, AgentResponse, Content, Message, SupportsAgentRun

from runcontrol_server.adapters.agent_framework import history, interrupts, middleware
from runcontrol_server.adapters.agent_framework.context import AgentCall, Hosting
from runcontrol_server.adapters.agent_framework.history import Json
from runcontrol_server.adapters.agent_framework.memory import Memory, recalled
from runcontrol_server.adapters.agent_framework.progress import Progress
from runcontrol_server.adapters.agent_framework.responses import finished, followed
from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.common.steering import with_steering
from runcontrol_server.agent import AgentError


async def run_agent(agent: SupportsAgentRun, hosting: Hosting) -> None:
    author = agent.name or hosting.run.agent
    progress = hosting.progress.at("agent")
    if not (hosting.is_continued and "requests" in progress.value):
        await _answer(agent, hosting, Memory(hosting.document, progress, agent, author))
    for request in progress.value["requests"]:
        interrupts.ask(hosting, Content.from_dict(request), author)


async def _answer(agent: SupportsAgentRun, hosting: Hosting, memory: Memory) -> None:
    run, document = hosting.run, hosting.document
    replies = [await interrupts.reply(hosting, answer) for answer in run.answers]
    roles = groupby(replies, lambda reply: "tool" if reply.type == "function_result" else "user")
    inputs, missed = [Message(role, list(contents)) for role, contents in roles], []
    if not inputs and memory.screens_input:
        # Middleware that checks only the last message must not let an earlier one through unchecked.
        inputs = [history.user_message(await with_steering(run))]
    elif not inputs:
        inputs = [history.user_message(run.input)]
        missed = [history.user_message(input) for input in await Repair.of(document).missed()]
    memories = document.value["agents"] if hosting.is_continued else await recalled(document)
    with document.together():
        hosting.begin_task()
        memory.begin(inputs, memories, missed)
        interrupts.store_denials(hosting)
    if hosting.is_continued:
        run.omit_repeats(message for attempt in run.attempts for message in attempt.messages)
    speaker = Speaker(run, memory.author, Progress(None), middleware.checks_responses(agent))
    agent_call = AgentCall(memory.author, memory.progress, speaker, memory)
    tools: dict[str, Any] = {"tools": interrupts.client_tools(run)} if run.input.tools else {}

    def keep(response: AgentResponse[Any]) -> Json:
        return {"requests": [request.to_dict() for request in response.user_input_requests]}

    try:
        await finished(start(hosting, agent, agent_call, inputs, keep, stream=run.streams_tokens, **tools))
    except BaseException:
        with document.together():
            agent_call.changes.store_after_stop(memory.session)
        raise


def start(
    hosting: Hosting,
    agent: SupportsAgentRun,
    agent_call: AgentCall,
    inputs: list[Message],
    keep: Callable[[AgentResponse[Any]], Json],
    *,
    gives_output: bool = True,
    **arguments: Any,
) -> Any:
    """`agent.run`, for a memory that has begun. `keep` gives what a later attempt needs of the response."""
    memory, progress = agent_call.memory, agent_call.progress
    assert memory
    hosting.agent_calls[id(memory.session)] = agent_call
    if hosting.options:
        # The patch of `run` decides where the history is kept.
        arguments["options"] = {name: value for name, value in hosting.options.items() if name != "store"}
    if hosting.function_invocation_kwargs:
        own = arguments.get("function_invocation_kwargs") or {}
        arguments["function_invocation_kwargs"] = {**hosting.function_invocation_kwargs, **own}

    def end(response: AgentResponse[Any]) -> None:
        del hosting.agent_calls[id(memory.session)]
        requests = response.user_input_requests
        try:
            output = response.value if gives_output and not requests else None
        except ValueError as error:
            memory.note([message.to_dict() for message in response.messages[-1:]])
            progress.forget_answer()
            raise AgentError("The agent's reply does not fit its response_format") from error
        with hosting.document.together():
            if output is not None:
                hosting.set_output(output)
            # An agent without middleware is a remote one, and only its service has its history.
            memory.end(response, keeps_service=not isinstance(agent, AgentMiddlewareLayer))
            interrupts.note_parameters(hosting, requests, memory.author)
            progress.replace(keep(response))

    def fail() -> None:
        # The error may be how a check refused the answer. Otherwise an open message stays, as cut off.
        progress.forget_answer()
        if agent_call.speaker and middleware.checks_replies(agent):
            agent_call.speaker.withdraw()

    return followed(agent.run(inputs, session=memory.session, **arguments), agent_call.speaker, end, fail)
