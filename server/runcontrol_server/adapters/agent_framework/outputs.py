"""Turns a workflow's events into the run's messages, output and custom events."""

from itertools import takewhile
from typing import Any

from agent_framework import AgentResponse, AgentResponseUpdate, Message, WorkflowEvent

from runcontrol_server.adapters.agent_framework.context import Hosting
from runcontrol_server.adapters.agent_framework.progress import Progress
from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.adapters.agent_framework.typed import plain

_STEPS = {"executor_invoked", "executor_completed", "executor_failed", "executor_bypassed"}
_UNREPORTED = {"started", "status", "failed", "request_info", "superstep_started", "superstep_completed"}


class Outputs:
    def __init__(self, hosting: Hosting, progress: Progress) -> None:
        self._hosting = hosting
        self._run = hosting.run
        self._progress = progress
        self._speakers: dict[str, Speaker] = {}

    def report(self, event: WorkflowEvent[Any]) -> None:
        executor = event.executor_id or ""
        if event.type in ("output", "intermediate"):
            self._output(executor, event.data, final=event.type == "output")
        elif event.type in _STEPS:
            if event.type == "executor_completed" and executor in self._speakers:
                self._speakers.pop(executor).end()
            self._emit(event.type, executor=executor)
        elif event.type not in _UNREPORTED:
            self._emit(event.type, executor=executor, data=plain(event.data))

    def _output(self, executor: str, data: Any, final: bool) -> None:
        # An agent's reply reaches the caller straight from the agent.
        if (
            isinstance(data, AgentResponse | AgentResponseUpdate)
            and executor in self._hosting.agent_executors
        ):
            return
        if executor not in self._speakers:
            self._speakers[executor] = Speaker(self._run, executor, self._progress)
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
                Speaker(self._run, message.author_name or executor, self._progress).say([message])
        elif final:
            self._hosting.set_output(plain(data))
        else:
            self._emit("intermediate", executor=executor, data=plain(data))

    def _emit(self, kind: str, **value: Any) -> None:
        self._progress.emit(self._run, f"agent_framework:{kind}", value)


def _messages(data: Any) -> list[Message]:
    if isinstance(data, AgentResponse):
        return data.messages
    items = data if isinstance(data, list) else [data]
    return items if all(isinstance(item, Message) for item in items) else []
