"""What a stopped, failed or declined turn had done. LangGraph itself drops it all at the next input."""

from itertools import takewhile
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import NULL_TASK_ID
from langgraph.constants import END
from langgraph.pregel._task_status import CONTROL_WRITES

from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.langgraph import messages
from runcontrol_server.adapters.langgraph.records import ROOT
from runcontrol_server.adapters.langgraph.saver import LedgerSaver
from runcontrol_server.adapters.langgraph.shape import Shape
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import Run


class History:
    def __init__(
        self, run: Run, shape: Shape, recorder: Recorder, saver: LedgerSaver, config: RunnableConfig
    ) -> None:
        self._run = run
        self._shape = shape
        self._thread = recorder.thread
        self._codec = recorder.codec
        self._saver = saver
        self._config = config

    async def messages(self, channel: str = "messages") -> list[Any]:
        return list((await self._shape.graph.aget_state(self._config)).values.get(channel) or [])

    def update_position(self, update: dict[str, Any]) -> None:
        """Like `Command(update=...)`, which would fail if an earlier attempt had given one at this step."""
        saved = self._saver.get_tuple(self._config)
        assert saved
        given = {name: value for task, name, value in saved.pending_writes or () if task == NULL_TASK_ID}
        self._saver.put_writes(saved.config, list((given | update).items()), NULL_TASK_ID)

    async def finish_turn(self) -> tuple[list[Any], list[Any]] | None:
        """Gives the graph's messages, and what they should be. None means that they are as they should be."""
        run, thread, ended = self._run, self._thread, self._thread.ended
        if not thread.unheard or (ended and not ended.paused and not ended.open_calls):
            return None
        repair = Repair(run, run.past[thread.turn :])
        writes = thread.writes.get((ROOT, thread.latest.get(ROOT, "")), {})
        finished = {task for (task, _), (_, channel, _) in writes.items() if channel not in CONTROL_WRITES}
        if finished and self._shape.inputs:
            await self._shape.graph.aupdate_state(self._config, None, as_node=END)
        results = await self._close_inner_histories(repair)
        if not self._shape.chat:
            return None
        old = await self.messages()
        new = await _closed(repair, old + await self._lost(repair, old, finished), results)
        if refused := await repair.refused_files():
            new = [messages.without_files(message, refused) for message in new]
        return old, new + self._unfinished(new)

    async def _lost(self, repair: Repair, old: list[Any], finished: set[str]) -> list[AIMessage]:
        """What was written inside the root graph's unfinished tasks, and the calls that were made there."""
        said = [entry for entry in self._thread.said if entry.task not in finished]
        decoded = [(entry.if_called, self._codec.decode(entry.message)) for entry in said]
        written = [*_last_turn(old), *(message for if_called, message in decoded if not if_called)]
        placed = {call["id"] for message in written for call in getattr(message, "tool_calls", ())}
        known = {getattr(message, "id", None) for message in old} - {None} | self._thread.refused
        # A later version of a message takes the place of the earlier.
        lost: dict[Any, AIMessage] = {}
        for if_called, message in decoded:
            if if_called:
                calls = [call for call in message.tool_calls if call["id"] not in placed]
                message.tool_calls = [call for call in calls if await repair.stored_result(call["id"])]
            if message.id not in known and (message.tool_calls or not if_called):
                lost[message.id or id(message)] = message
        return list(lost.values())

    def _unfinished(self, history: list[Any]) -> list[AIMessage]:
        thread = self._thread
        if thread.unsure:
            return []
        # A message is stored before it ends, so a crash can leave it both stored and unfinished.
        turn = _last_turn(history)
        answered = takewhile(lambda message: not isinstance(message, ToolMessage), turn)
        stored = {message.text for message in answered if isinstance(message, AIMessage)}
        stored |= {self._codec.decode(entry.message).text for entry in thread.said}
        return [
            AIMessage(message.text)
            for message in Repair(self._run, [self._run.past[thread.unheard - 1]]).unfinished()
            if message.author not in thread.asides and message.text not in stored
        ]

    async def _close_inner_histories(self, repair: Repair) -> dict[str, ToolMessage]:
        """Closes the calls in each history that no input can reach, in its checkpoint.

        A graph whose input has no messages may keep some. A subgraph compiled with `checkpointer=True` has
        its own too, in a namespace without task ids. It merges its parent's messages into those by id, so
        the parent must get the results that this gives.
        """
        results: dict[str, ToolMessage] = {}
        for thread, ns in list(self._thread.latest):
            if thread or ":" in ns or (not ns and self._shape.chat):
                continue
            place = {"thread_id": self._run.session_id, "checkpoint_ns": ns}
            saved = self._saver.get_tuple({"configurable": place})
            assert saved
            values = saved.checkpoint["channel_values"]
            if not isinstance(own := values.get("messages"), list):
                continue
            if messages.open_calls(own):
                own = values["messages"] = await _closed(repair, own, {})
                self._saver.put(saved.config, saved.checkpoint, saved.metadata, {"messages": 0})
            results |= {each.tool_call_id: each for each in _last_turn(own) if isinstance(each, ToolMessage)}
        return results


def _last_turn(history: list[Any]) -> list[Any]:
    """The messages after the user's last, the latest first."""
    return list(takewhile(lambda message: not isinstance(message, HumanMessage), reversed(history)))


async def _closed(repair: Repair, history: list[Any], known: dict[str, ToolMessage]) -> list[Any]:
    history = list(history)
    for index, call in reversed(messages.open_calls(history)):
        message = known.get(call["id"])
        if message is None:
            message = messages.tool_message(call["name"], await repair.result(call["id"]))
            message.id = str(uuid4())
        history.insert(index, message)
    return history
