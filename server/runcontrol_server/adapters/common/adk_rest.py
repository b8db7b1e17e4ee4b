"""What the edge for ADK's REST API and the ADK adapter tell each other. It does not import ADK."""

from typing import Any, Literal

from msgspec import Raw, Struct

# The Custom events of a run that came by that API. The values are in the form that ADK sends.
# One of ADK's events.
EVENT = "adk:rest:event"
# A `Piece` of an event that is too large for one Custom.
PIECE = "adk:rest:piece"
# `Partials`.
PARTIALS = "adk:rest:partials"
# ADK's runner has returned. If the run fails after that, ADK has told of the cause in an event.
RETURNED = "adk:rest:returned"


class Piece(Struct):
    text: str
    first: bool
    last: bool


class Partials(Struct, omit_defaults=True):
    """Each of these partial events is a model's response joined with the latest `shared`."""

    responses: list[Raw]
    shared: Raw = Raw()


class Request(Struct, omit_defaults=True):
    """A run's `native_json`: what a request has besides the run's input."""

    # The message's parts. A text is given as its length in `Input.text`, where newlines join them. Inline
    # data lacks its bytes, which are the next file. None stands for the next item of `Input.data_json`.
    parts: list[dict[str, Any] | None] = []
    # The function responses that answer interrupts, by id and without the `response`, which is the payload.
    responses: dict[str, dict[str, Any]] = {}
    # Those of them whose `response` is the payload itself, where ADK would also take {"result": payload}.
    unwrapped: list[str] = []
    state_keys: list[str] = []
    invocation_id: str | None = None
    service_tier: str | None = None
    # The run adds the session to memory, and does not call the agent.
    remember: bool = False


class Inquiry(Struct):
    """What a worker is asked about an app."""

    about: Literal["app", "agents", "events"]
    # For "events": those that a new session is to begin with. The answer is an empty item and a
    # FinishedRun for each of their runs, or else only a `Refusal`.
    events: list[dict[str, Any]] = []


class Refusal(Struct):
    status: int
    detail: Any
