"""The served agent's history, and its repair after a run that was cut off."""

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.items import Item, call_id
from runcontrol_server.agent import Document


async def repaired(document: Document) -> list[Item]:
    """The history, with what a stop, a failure or a declined approval kept out of it."""
    history: list[Item] = list(document.value.get("items", []))
    repair = Repair.of(document)
    for call in items.open_calls(history):
        result = await repair.stored_result(call_id(call))
        parts = items.output_in_parts(call, result.value) if result else []
        history += parts or items.outputs(call, await repair.result_text(call_id(call)))
    history += map(items.assistant, repair.unfinished_texts(document.value.get("agent", "")))
    return history
