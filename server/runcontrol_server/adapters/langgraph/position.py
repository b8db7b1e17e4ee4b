"""Makes a graph that goes on from an earlier attempt behave as if nothing had disturbed it.

LangGraph takes every resume for the answer to a pause: it passes breakpoints, and its limits start anew.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from langgraph._internal._config import patch_configurable
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINT_MAP, CONFIG_KEY_RESUMING, INTERRUPT, TASKS
from langgraph.channels import UntrackedValue
from langgraph.pregel._loop import PregelLoop

from runcontrol_server.adapters.langgraph.records import Counted, Untracked
from runcontrol_server.adapters.langgraph.saver import LedgerSaver
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import AgentError, Run

# LangChain's middleware for limits keeps these out of checkpoints. Other such channels may hold secrets.
_COUNTERS = ("run_model_call_count", "run_tool_call_count")


class Position:
    def __init__(self, run: Run, recorder: Recorder, saver: LedgerSaver) -> None:
        self._run = run
        self._recorder = recorder
        self._saver = saver
        self._earlier = recorder.thread.progress.copy()
        # A run that proceeds has limits of its own.
        self._is_same_run = [attempt.status for attempt in run.attempts] == ["running"]

    def note_untracked(self, loop: PregelLoop, writes: Sequence[tuple[str, Any]]) -> None:
        for name, value in writes:
            if name in _COUNTERS:
                self._recorder.write(Counted("|".join(loop.checkpoint_ns), name, value))
            elif isinstance(loop.specs.get(name), UntrackedValue):
                self._run.stay()
                self._recorder.write(Untracked("|".join(loop.checkpoint_ns), name))

    @contextmanager
    def going_on(self, loop: PregelLoop) -> Iterator[None]:
        """Corrects what a graph makes of its checkpoint in the block."""
        given = loop.config["configurable"]
        parents = given.get(CONFIG_KEY_CHECKPOINT_MAP, {})
        if loop.is_nested and loop.checkpoint_metadata.get("parents", parents) != parents:
            # A subgraph with `checkpointer=True` has found where it ended the last time that it was called.
            loop.config = patch_configurable(loop.config, {CONFIG_KEY_RESUMING: False})
        id, seen = loop.checkpoint["id"], dict(loop.checkpoint["versions_seen"].get(INTERRUPT, {}))
        yield
        if loop.checkpoint["id"] != id:
            return
        self._check_nothing_is_lost(loop)
        if id in self._earlier.checkpoints:
            loop.checkpoint["versions_seen"][INTERRUPT] = seen
            if loop.interrupt_after and self._follows_breakpoint(loop):
                loop.interrupt_before = "*"
        if self._is_same_run:
            loop.stop -= self._steps_taken(loop)
            for (ns, name), count in self._earlier.counts.items():
                if ns == "|".join(loop.checkpoint_ns) and name in loop.channels:
                    loop.channels[name].update([count])

    def _check_nothing_is_lost(self, loop: PregelLoop) -> None:
        if lost := [name for ns, name in self._earlier.untracked if ns == "|".join(loop.checkpoint_ns)]:
            raise AgentError(
                f"The run cannot go on, since the value of its channel {min(lost)!r} is gone. An "
                "UntrackedValue is never stored. Send a new message instead"
            )

    def _follows_breakpoint(self, loop: PregelLoop) -> bool:
        before = self._saver.get_tuple(loop.prev_checkpoint_config) if loop.prev_checkpoint_config else None
        if not before or before.metadata.get("source") == "input":
            return False
        old, new = before.checkpoint["versions_seen"], loop.checkpoint["versions_seen"]
        ran = {name for name in new.keys() - {INTERRUPT} if new[name] != old.get(name)}
        ran |= {send.node for send in before.checkpoint["channel_values"].get(TASKS, ())}
        return loop.interrupt_after == "*" or not ran.isdisjoint(loop.interrupt_after)

    def _steps_taken(self, loop: PregelLoop) -> int:
        """The checkpoints since the graph took its input, or was resumed with answers."""
        count, id = 0, loop.checkpoint["id"]
        while put := self._earlier.checkpoints.get(id):
            count += 1
            if self._recorder.codec.decode(put.header)[1].get("source") == "input":
                break
            id = put.parent or ""
        return count
