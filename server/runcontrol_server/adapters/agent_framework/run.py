"""Runs an agent on a session that the ledger keeps."""

from itertools import groupby
from typing import Any

from agent_framework import AgentMiddlewareLayer, AgentResponse, Message, SupportsAgentRun

from runcontrol_server.adapters.agent_framework import history, interrupts, watching
from runcontrol_server.adapters.agent_framework.memory import Memory, recalled
from runcontrol_server.adapters.agent_framework.speech import Speaker, followed
from runcontrol_server.adapters.agent_framework.watching import AgentCall, FrameworkRun
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.agent import Document, Run


def begin(run: Run) -> FrameworkRun:
    framework_run = FrameworkRun(run, Document(run))
    watching.current.set(framework_run)
    return framework_run


def start(
    framework_run: FrameworkRun,
    agent: SupportsAgentRun,
    agent_call: AgentCall,
    inputs: list[Message],
    gives_output: bool,
    **options: Any,
) -> Any:
    """`agent.run`, for a call whose memory has begun."""
    memory = agent_call.memory
    assert memory
    framework_run.agent_calls[id(memory.session)] = agent_call

    def end(response: AgentResponse[Any]) -> None:
        del framework_run.agent_calls[id(memory.session)]
        # An agent without middleware is a remote one, and only its service has its history.
        memory.end(response, keeps_service=not isinstance(agent, AgentMiddlewareLayer))
        if gives_output and not response.user_input_requests and response.value is not None:
            framework_run.run.set_output(response.value)

    return followed(agent.run(inputs, session=memory.session, **options), agent_call.speaker, end)


async def run_agent(agent: SupportsAgentRun, run: Run) -> None:
    framework_run = begin(run)
    author = agent.name or run.agent
    replies = [await interrupts.reply(framework_run, it) for it in run.answers]
    roles = groupby(replies, lambda it: "tool" if it.type == "function_result" else "user")
    inputs = [Message(role, list(contents)) for role, contents in roles] or [history.user_message(run.input)]
    memory = Memory(run, framework_run.document, agent, author)
    missed = [history.user_message(it) for it in await Repair.of(framework_run.document).missed()]
    memory.begin(inputs, await recalled(run, framework_run.document), missed)
    tools = {"tools": interrupts.client_tools(run)} if run.input.tools else {}
    try:
        stream = start(
            framework_run,
            agent,
            AgentCall(author, Speaker(run, author), memory),
            inputs,
            True,
            stream=True,
            **tools,
        )
        async with stream:
            response = await stream.get_final_response()
    finally:
        memory.store_state()
    for request in response.user_input_requests:
        interrupts.ask(framework_run, request, author)
