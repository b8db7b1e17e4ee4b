"""The served agent's history, and its repair after a run that was cut off."""

from runcontrol_server.adapters.common.files import left_out_note
from runcontrol_server.adapters.common.given import Reply, given_history, result_text
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.items import Item, call_id
from runcontrol_server.agent import Document, File, Input, json_text


def stored(document: Document) -> list[Item]:
    """Claude's thinking is bound to the tools that it was offered, so it goes when the caller's change."""
    history: list[Item] = document.value.get("items", [])
    if document.value.get("client_tools") == _client_tools(document):
        return list(history)
    return [item for item in history if not items.is_claudes_thinking(item)]


def beginning(document: Document) -> dict[str, object]:
    """The members that an attempt stores together with the history that `stored` gave."""
    return {"client_tools": _client_tools(document), "ending": None}


def before_last_message(history: list[Item]) -> list[Item]:
    """Without the user's last message and all that came of it."""
    return history[
        : max((index for index, item in enumerate(history) if item.get("role") == "user"), default=0)
    ]


def _client_tools(document: Document) -> list[list[object]]:
    return [[tool.name, tool.description, tool.schema] for tool in document.run.input.tools]


async def repaired(document: Document) -> list[Item]:
    """The history, with what a stop, a failure or a declined approval kept out of it."""
    history = stored(document)
    # OpenAI refuses reasoning that nothing follows.
    while history and history[-1].get("type") == "reasoning":
        history.pop()
    repair = Repair.of(document)
    for file in await repair.refused_files():
        _leave_out(history, file)
    if "items" not in document.value:
        history = [item for entry in await given_history(document.run) for item in _given(entry)]
    for call in items.open_calls(history):
        result = await repair.stored_result(call_id(call))
        in_parts = result and items.output_in_parts(call, result.value)
        history.append(in_parts or items.output(call, await repair.result_text(call_id(call))))
    history += map(items.assistant, repair.unfinished_texts(document.value.get("agent", "")))
    return history


def _given(entry: Input | Reply) -> list[Item]:
    if isinstance(entry, Input):
        return [items.user(entry)]
    calls = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json_text(call.args)}
        for call, _ in entry.calls
    ]
    outputs = map(items.output, calls, (result_text(result) for _, result in entry.calls))
    return [*([items.assistant(entry.text)] if entry.text else []), *calls, *outputs]


def _leave_out(history: list[Item], file: File) -> None:
    """Only the last message that has the file is changed, since the model has answered to any other."""
    refused, note = items.file_part(file), items.text_part(left_out_note(file))
    for index, item in reversed(list(enumerate(history))):
        if item.get("role") == "user" and isinstance(item["content"], list) and refused in item["content"]:
            history[index] = {
                **item,
                "content": [note if part == refused else part for part in item["content"]],
            }
            return
