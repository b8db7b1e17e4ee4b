"""The function calls in a list of ADK events that have no final response yet."""

from dataclasses import dataclass, replace
from typing import Any

from google.adk.events import Event
from google.adk.flows.llm_flows import functions
from google.genai import types

from runcontrol_server.agent import DECLINED as DECLINED_TEXT

CONFIRMATION = functions.REQUEST_CONFIRMATION_FUNCTION_CALL_NAME
CREDENTIAL = functions.REQUEST_EUC_FUNCTION_CALL_NAME
INPUT = functions.REQUEST_INPUT_FUNCTION_CALL_NAME
# ADK keeps an event out of the prompt if any of its parts has one of these names.
HIDDEN = (CONFIRMATION, CREDENTIAL)
# The code of the events that ADK adds to an aborted invocation. Its routing skips them.
ABORTED = "INVOCATION_ABORTED"
DECLINED = {"error": DECLINED_TEXT}


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in an invocation an event happened, which decides the agents that see it."""

    author: str
    invocation_id: str
    branch: str | None
    isolation_scope: str | None

    @classmethod
    def of(cls, event: Event) -> "Origin":
        return cls(event.author, event.invocation_id, event.branch, event.isolation_scope)

    def event(self, role: str, parts: list[types.Part], **fields: Any) -> Event:
        fields = {"author": self.author, "content": types.Content(role=role, parts=parts), **fields}
        return Event(
            invocation_id=self.invocation_id,
            branch=self.branch,
            isolation_scope=self.isolation_scope,
            **fields,
        )


@dataclass(frozen=True, slots=True)
class OpenCall:
    id: str
    name: str
    args: dict[str, Any]
    origin: Origin
    # The index, in `run.past`, of the run that made it.
    run: int
    long_running: bool
    # It waits for a confirmation or a credential, which a call of its own asks for.
    held: bool = False
    # What a long-running tool returned when it started.
    interim: dict[str, Any] | None = None
    # The images and files of a result whose step has not ended.
    media: list[types.FunctionResponsePart] | None = None

    def response(self, value: Any) -> types.Part:
        value = value if isinstance(value, dict) else {"result": value}
        response = types.FunctionResponse(id=self.id, name=self.name, response=value, parts=self.media)
        return types.Part(function_response=response)


def track(calls: dict[str, OpenCall], event: Event, run: int) -> None:
    actions = event.actions
    for part in (event.content and event.content.parts) or ():
        if (made := part.function_call) and made.id:
            long_running = made.id in (event.long_running_tool_ids or ())
            origin = Origin.of(event)
            calls[made.id] = OpenCall(made.id, made.name or "", made.args or {}, origin, run, long_running)
        elif (response := part.function_response) and (call := calls.get(response.id or "")):
            if call.id in actions.requested_tool_confirmations or call.id in actions.requested_auth_configs:
                calls[call.id] = replace(call, held=True, media=None)
            elif call.long_running and event.author != "user" and not event.error_code:
                calls[call.id] = replace(call, held=False, interim=response.response or {}, media=None)
            else:
                del calls[call.id]
