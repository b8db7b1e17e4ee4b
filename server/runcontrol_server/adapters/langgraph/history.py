"""What a stopped, failed or declined turn had done. LangGraph itself drops it all at the next input."""

from itertools import takewhile
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph.constants import END
from langgraph.pregel._task_status import CONTROL_WRITES

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.langgraph import messages
from runcontrol_server.adapters.langgraph.saver import LedgerSaver
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.adapters.langgraph.thread import ROOT, Journal
from runcontrol_server.agent import Run


async def finish_turn(
    run: Run, shape: Shape, journal: Journal, saver: LedgerSaver, config: RunnableConfig
) -> tuple[list[Any], list[Any]]:
    """Gives the graph's messages, and what they should be."""
    thread = journal.thread
    writes = thread.writes.get((ROOT, thread.latest.get(ROOT, "")), {})
    finished = {task for (task, _), (_, channel, _) in writes.items() if channel not in CONTROL_WRITES}
    if finished and shape.inputs:
        await shape.graph.aupdate_state(config, None, as_node=END)
    results = await _close_subgraphs(run, journal, saver)
    if not shape.chat:
        return [], []
    old = await messages_of(shape, config)
    ids = {getattr(it, "id", None) for it in old} - {None} | thread.refused
    said = [(it.task, journal.codec.decode(it.message)) for it in thread.said]
    lost = [message for task, message in said if task not in finished and message.id not in ids]
    new = await _closed(run, journal, old + lost, results)
    last = Repair(run, [run.past[thread.unheard - 1]]).unfinished() if thread.unheard else []
    # A message is recorded before it ends, so a crash can leave it both stored and unfinished.
    stored = {message.text for _, message in said}
    stored |= {it.text for it in old[-1:] if isinstance(it, AIMessage)}
    new += [AIMessage(it.text) for it in last if it.author not in thread.asides and it.text not in stored]
    return old, new


async def messages_of(shape: Shape, config: RunnableConfig) -> list[Any]:
    return list((await shape.graph.aget_state(config)).values.get("messages") or [])


async def _closed(run: Run, journal: Journal, history: list[Any], known: dict[str, ToolMessage]) -> list[Any]:
    history = list(history)
    for index, call in reversed(messages.open_calls(history)):
        message = known.get(call["id"])
        if message is None:
            result = await Repair(run, [run.past[journal.thread.turn]]).result(call["id"])
            message = messages.tool_message(call["name"], result)
            message.id = str(uuid4())
        history.insert(index, message)
    return history


async def _close_subgraphs(run: Run, journal: Journal, saver: LedgerSaver) -> dict[str, ToolMessage]:
    """One compiled with `checkpointer=True` has a history of its own, in a namespace without task ids.

    It merges its parent's messages into that by id, so the parent must get the same results: this gives them.
    """
    results: dict[str, ToolMessage] = {}
    for thread, ns in list(journal.thread.latest):
        if thread or not ns or ":" in ns:
            continue
        saved = saver.get_tuple({"configurable": {"thread_id": run.session_id, "checkpoint_ns": ns}})
        assert saved
        values = saved.checkpoint["channel_values"]
        if not isinstance(own := values.get("messages"), list):
            continue
        if messages.open_calls(own):
            own = values["messages"] = await _closed(run, journal, own, {})
            saver.put(saved.config, saved.checkpoint, saved.metadata, {"messages": 0})
        turn = takewhile(lambda it: not isinstance(it, HumanMessage), reversed(own))
        results |= {it.tool_call_id: it for it in turn if isinstance(it, ToolMessage)}
    return results
