"""Turns a workflow's events into the run's messages, output and custom events."""

from collections.abc import Container
from itertools import takewhile
from typing import Any

from agent_framework import AgentResponse, AgentResponseUpdate, Message, WorkflowEvent

from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.adapters.agent_framework.typed import plain
from runcontrol_server.agent import Run

_STEPS = {"executor_invoked", "executor_completed", "executor_failed", "executor_bypassed"}
_UNREPORTED = {"started", "status", "failed", "request_info", "superstep_started", "superstep_completed"}


class Outputs:
    def __init__(self, run: Run, agent_executors: Container[str] = ()) -> None:
        """The replies of `agent_executors` reach the caller straight from their agents."""
        self._run = run
        self._agent_executors = agent_executors
        self._speakers: dict[str, Speaker] = {}

    def report(self, event: WorkflowEvent[Any]) -> None:
        executor = event.executor_id or ""
        if event.type in ("output", "intermediate"):
            self._output(executor, event.data, final=event.type == "output")
        elif event.type in _STEPS:
            if event.type == "executor_completed" and executor in self._speakers:
                self._speakers.pop(executor).end()
            self._run.emit(f"agent_framework:{event.type}", {"executor": executor})
        elif event.type not in _UNREPORTED:
            self._run.emit(f"agent_framework:{event.type}", {"executor": executor, "data": plain(event.data)})

    def _output(self, executor: str, data: Any, final: bool) -> None:
        if isinstance(data, AgentResponse | AgentResponseUpdate) and executor in self._agent_executors:
            return
        if executor not in self._speakers:
            self._speakers[executor] = Speaker(self._run, executor)
        speaker = self._speakers[executor]
        if isinstance(data, AgentResponseUpdate):
            speaker.update(data)
        elif isinstance(data, str):
            speaker.end()
            speaker.end(data)
        elif messages := _messages(data):
            speaker.end()
            answers = list(takewhile(lambda message: message.role == "assistant", reversed(messages)))
            for message in reversed(answers):
                Speaker(self._run, message.author_name or executor).say([message])
        elif final:
            self._run.set_output(plain(data))
        else:
            self._run.emit("agent_framework:intermediate", {"executor": executor, "data": plain(data)})


def _messages(data: Any) -> list[Message]:
    if isinstance(data, AgentResponse):
        return data.messages
    items = data if isinstance(data, list) else [data]
    return items if all(isinstance(item, Message) for item in items) else []
