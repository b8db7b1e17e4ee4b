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


def artifact_form(part: Any, custom_metadata: Any) -> tuple[bytes, str, dict[str, Any]]:
    """An artifact's content, media type and metadata. `part` is genai's type, or the edge's copy of that."""
    notes = {"custom": custom_metadata}
    if file := part.inline_data:
        data, media_type = file.data or b"", file.mime_type or "application/octet-stream"
        notes["display_name"] = file.display_name
    elif part.text is not None:
        data, media_type, notes["form"] = part.text.encode(), "text/plain", "text"
    else:
        data, media_type = part.model_dump_json(exclude_none=True).encode(), "application/json"
        notes |= {"form": "part", "mime_type": part.file_data and part.file_data.mime_type}
    return data, media_type, {"adk": notes}


def artifact_notes(metadata: Any) -> dict[str, Any]:
    """Empty for an artifact that was not saved through ADK."""
    notes: dict[str, Any] = metadata.get("adk", {}) if isinstance(metadata, dict) else {}
    return notes
