"""The SDK's pauses as interrupts, and their answers as the items that it goes on from."""

import json
from typing import Any

from agents import (
    ToolApprovalItem,
)

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.conversation import Shared
from runcontrol_server.adapters.openai_agents.items import call_id
from runcontrol_server.agent import NO_EDITS, clone


def ask(shared: Shared, requests: list[ToolApprovalItem]) -> None:
    run = shared.run
    inner = {id: it for id, it in shared.inner.items() if items.open_calls(it.items)}
    shared.document.update(inner={id: {"items": it.items, "agent": it.author} for id, it in inner.items()})
    for request in requests:
        raw: Any = request.raw_item
        call = raw if isinstance(raw, dict) else raw.model_dump(mode="json", exclude_none=True)
        name, author = items.name_of(call), request.agent.name
        use = run.tool(name, items.arguments_of(call), id=call_id(call), author=author)
        if call["type"] != "function_call":
            run.request_approval(use, parameters=NO_EDITS)
        elif tool := shared.tools.get((author, name)):
            run.request_approval(use, parameters=tool.params_json_schema)
        else:
            run.request_client_tool(use)


async def answered(shared: Shared, paused: dict[str, Any]) -> dict[str, Any]:
    """A paused conversation with the edits made, and with results for the calls that need not run."""
    run, history = shared.run, clone(paused["items"])
    edits = {it.call.id: it.call.args for it in run.answers if it.call and it.edited}
    repair = Repair.of(shared.document)
    for call in items.open_calls(history):
        id = call_id(call)
        if await repair.stored_result(id):
            history += items.outputs(call, await repair.result_text(id))
        elif call["type"] == items.MCP_APPROVAL:
            await run.tool(call["name"], items.arguments_of(call), id=id, author=paused["agent"]).start()
            history.append(items.mcp_approval(call, True))
        elif id in edits:
            call["arguments"] = json.dumps(edits[id])
    return {"items": history, "agent": paused["agent"]}
