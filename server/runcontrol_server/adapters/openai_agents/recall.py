"""Gives a call what it gave in an earlier attempt. The ledger has JSON, but a model reads an object's str."""

from contextlib import suppress
from typing import Any, get_type_hints

from agents import Agent, FunctionTool
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.agent import Document, ToolResult, encodable

WITHHELD = "The tool ran, but its result was withheld, because the output guardrails had not passed it."


class Notes:
    """The document's member "notes", which has these for the calls of the latest reply.

    texts   By call id, what the model reads of a result, where its JSON does not tell.
    inner   By the id of a marked call, the ids of the calls that agents have made inside it.
    """

    def __init__(self, document: Document, goes_on: bool) -> None:
        self._document = document
        self._earlier: dict[str, Any] = (document.value.get("notes") or {}) if goes_on else {}

    def note_result(self, call_id: str, result: Any) -> None:
        if isinstance(result, str) or items.is_in_parts(result):
            return
        text = encodable(str(result))
        # Bytes that are not text, or a cycle, have no JSON to compare with.
        with suppress(ValueError):
            if text == str(to_jsonable_python(result, serialize_unknown=True)):
                return
        self._note("texts", call_id, text)

    def note_inner_call(self, outer_id: str, call_id: str) -> None:
        self._note("inner", outer_id, [*self._of("inner").get(outer_id, ()), call_id])

    def earlier_inner_calls(self, outer_id: str) -> list[str]:
        ids: list[str] = self._earlier.get("inner", {}).get(outer_id, [])
        return ids

    def recalled(self, result: ToolResult, tool: FunctionTool, agent: Agent[Any]) -> Any:
        """An object of the tool's or the agent's declared type, if that reads as the original did."""
        if not is_the_tools_own(result):
            return problem_in(result)
        text = self._earlier.get("texts", {}).get(result.call_id)
        if text is None:
            # To the SDK, None would mean that the tool is still to run.
            return "None" if result.value is None else result.value
        kinds: list[Any] = [_return_type(tool), agent.output_type]
        for kind in kinds:
            with suppress(PydanticUserError, ValidationError):
                if str(value := TypeAdapter(kind).validate_python(result.value, by_name=True)) == text:
                    return value
        return text

    def _of(self, kind: str) -> dict[str, Any]:
        members: dict[str, Any] = (self._document.value.get("notes") or {}).get(kind, {})
        return members

    def _note(self, kind: str, call_id: str, value: Any) -> None:
        notes = self._document.value.get("notes") or {}
        self._document.update(notes={**notes, kind: {**self._of(kind), call_id: value}})


def is_the_tools_own(result: ToolResult) -> bool:
    """False for what stands in for a result that the SDK never had, or was not allowed to use."""
    if result.outcome == "succeeded":
        return bool(result.value != WITHHELD)
    return result.outcome == "failed" and isinstance(result.value, str)


def problem_in(result: ToolResult) -> str:
    value = result.value
    return str(value.get("error", value) if isinstance(value, dict) else value)


def _return_type(tool: FunctionTool) -> Any:
    # An annotation may name what is imported only for type checkers.
    with suppress(NameError, TypeError):
        return get_type_hints(getattr(tool, "__wrapped__", None)).get("return")
    return None
