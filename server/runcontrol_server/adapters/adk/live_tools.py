"""The tool calls of a live model. Each is a call in its exchange, though its tool may go on for longer."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from google.adk.agents import Context
from google.adk.events import Event
from google.adk.flows.llm_flows.tools._live_caller import _pending_response
from google.adk.flows.llm_flows.tools._thread_pool import _is_sync_tool
from google.adk.tools._node_tool import NodeTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.genai import types

from runcontrol_server.adapters.adk.calls import Calls, Runner, _outcome, current_tool
from runcontrol_server.adapters.adk.live_exchanges import Exchanges
from runcontrol_server.adapters.adk.live_link import result_as_text
from runcontrol_server.adapters.adk.live_services import LiveSessions
from runcontrol_server.agent import Outcome, ToolUse, encodable

# At a barge-in, a tool has so many seconds to stop or to finish. After that it costs the connection.
_TIME_TO_END = 5
_CUT_OFF = {"error": "The call was cut off before it returned, so its outcome is unknown."}


@dataclass(slots=True)
class _Call:
    # Whether the model waits for the result. If so, a barge-in cancels the tool.
    blocks: bool
    task: asyncio.Task[Any] | None = None
    use: ToolUse | None = None
    # Its tool has begun in a thread, which only the end of its process can stop.
    in_thread: bool = False
    # The model no longer waits for it.
    abandoned: bool = False


class LiveCalls(Calls):
    def __init__(
        self, exchanges: Exchanges, sessions: LiveSessions, abort: asyncio.Event, checks_events: bool
    ) -> None:
        super().__init__(exchanges.run, sessions, abort, checks_events)
        self._exchanges = exchanges
        self._live_sessions = sessions
        # The calls of this exchange whose results the model has not been sent.
        self._open: dict[str, _Call] = {}
        # Those whose exchange ended before ADK had come to them.
        self._dropped: set[str] = set()
        # The latest further result of each call, with its agent, until the model next speaks.
        self._updates: dict[str | None, tuple[types.FunctionResponse, str]] = {}
        exchanges.on_end.append(self._end_exchange)

    def expect(self, id: str, blocks: bool) -> None:
        self._open[id] = _Call(blocks)

    async def of_live_model(
        self,
        tool: BaseTool,
        args: dict[str, Any],
        context: Context,
        execute: Callable[[Runner], Awaitable[Event | None]],
        run_tool: Runner,
    ) -> Event | None:
        """Like `of_model`, without what is there for later attempts and for pauses."""
        id = context.function_call_id or ""
        if id in self._dropped:
            self._dropped.remove(id)
            return None
        call = self._open.setdefault(id, _Call(blocks=True))
        call.task = asyncio.current_task()
        outcome: Outcome = "not_run"

        async def admit() -> None:
            if self._open.get(id) is not call:
                await self._exchanges.converse()
                self._open[id] = call
            call.use = await self._start(self._prepare(tool, args, id, context.agent_name))

        async def run_admitted() -> Any:
            nonlocal outcome
            await admit()
            outcome, call.in_thread = "failed", runs_in_thread(tool)
            result = await run_tool()
            outcome = _outcome(result)
            return result

        current_tool.set(tool)
        try:
            event = await execute(run_admitted)
        except BaseException as error:
            use, call.use = call.use, None
            if use and call.in_thread and isinstance(error, asyncio.CancelledError):
                _cut_off(use)
            else:
                self._abandon(use, error)
            raise
        if event is None:
            # A long-running tool has left the result to the caller.
            call.task = None
            return None
        response = event.get_function_responses()[0]
        response.response = encodable(response.response)
        actions = context.actions
        if id in actions.requested_tool_confirmations or id in actions.requested_auth_configs:
            # ADK cannot pause a live model, but would have it ask for an answer that nobody can give.
            needed = "an approval" if id in actions.requested_tool_confirmations else "a credential"
            why = f"The tool was not run. It needs {needed}, which cannot be given in a live call."
            outcome, response.response = "not_run", {"error": why}
        if call.use is None:
            await admit()
        use, call.use, call.task = call.use, None, None
        if use and self._open.get(id) is call and self._checks_events:
            self._unchecked[id] = use, outcome
        elif use and self._open.get(id) is call:
            with self._run.together():
                self._sessions.write_state(actions.state_delta)
                use.end(self._shown(response.response), outcome)
        if call.abandoned and event.content and (requests := context._invocation_context.live_request_queue):
            # The tool has had its effect, which the model must learn. The ledger's result is the history's.
            requests.send_content(event.content)
            return None
        return event

    def blocking(self) -> list[str]:
        return [id for id, call in self._open.items() if call.blocks]

    async def cancel_blocking(self) -> None:
        """A run must not end while a tool that it waits for can still act."""
        running = []
        for call in self._open.values():
            call.abandoned = call.blocks
            if call.blocks and call.task:
                running.append(call.task)
                if not call.in_thread:
                    call.task.cancel()
        if running:
            await asyncio.wait(running, timeout=_TIME_TO_END)

    async def of_node(self, *arguments: Any) -> Any:
        async with self._exchanges.held():
            return await super().of_node(*arguments)

    async def take_callers_result(self, result: types.FunctionResponse) -> None:
        call = self._open.get(result.id or "")
        if call and call.task:
            # The caller learns of a call before its tool begins, and can be quicker than that.
            await asyncio.wait([call.task], timeout=_TIME_TO_END)
        if call and call.use and not call.task:
            call.use.end(self._shown(result.response))
            call.use = None

    def on_result_sent(self, result: types.FunctionResponse, author: str) -> None:
        call = self._open.get(result.id or "")
        if call and not call.use:
            del self._open[result.id or ""]
        else:
            self._updates[result.id] = result, author

    async def store_updates(self) -> None:
        """ADK stores nothing that a streaming tool yields, so history would not show why the model spoke."""
        updates, self._updates = self._updates, {}
        # A plugin that masks results is never shown these.
        for result, author in () if self._checks_events else updates.values():
            value = self._shown(result.response)
            self._run.emit(
                "adk:tool_update", {"tool_call_id": result.id, "name": result.name, "result": value}
            )
            await self._live_sessions.append_aside(author, result_as_text(result))

    def _abandon(self, use: ToolUse | None, error: BaseException | None = None) -> None:
        """A barge-in or a transfer cancels a tool. A call that was left open would cost the connection."""
        if use and isinstance(error, asyncio.CancelledError) and not self._run.signal.aborted:
            use.end(_CUT_OFF, "unknown")
        else:
            super()._abandon(use, error)

    def _end_exchange(self) -> None:
        calls, self._open = self._open, {}
        for id, call in calls.items():
            if not call.blocks:
                if call.use:
                    call.use.end(_pending_response())
            elif call.task and not call.task.done():
                call.task.cancel()
                if call.use:
                    _cut_off(call.use)
            elif call.use:
                call.use.end(_CUT_OFF, "unknown")
            elif not call.task:
                self._dropped.add(id)
        self.end_unchecked()
        self._unchecked.clear()


def runs_in_thread(tool: BaseTool) -> bool:
    return isinstance(tool, FunctionTool | NodeTool) and _is_sync_tool(tool)


def _cut_off(use: ToolUse) -> None:
    """Tells the run that the tool may still be at work. The connection is then stopped, and made again."""
    use.__exit__(asyncio.CancelledError, asyncio.CancelledError(), None)
