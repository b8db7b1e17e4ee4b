"""What a context provider saves after a run is outside the ledger, and has no way to be taken back."""

import functools
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from agent_framework import ContextProvider, InMemoryHistoryProvider

from runcontrol_server.agent import current_run

# Their `after_run` changes only the session, which a rewind restores.
_KEEP_TO_THE_SESSION = {"ContextProvider", "CompactionProvider", "SecureAgentConfig"}
_watched: set[type[ContextProvider]] = set()


def list_as_effects(providers: Iterable[ContextProvider]) -> None:
    for provider in providers:
        after_run = provider.after_run
        is_frameworks = after_run.__module__.startswith("agent_framework.")
        if not (
            type(provider) in _watched
            or isinstance(provider, InMemoryHistoryProvider)
            or (is_frameworks and after_run.__qualname__.partition(".")[0] in _KEEP_TO_THE_SESSION)
        ):
            _watch(type(provider))


def _watch(kind: type[ContextProvider]) -> None:
    _watched.add(kind)
    after_run = kind.after_run

    @functools.wraps(after_run)
    async def listed(self: ContextProvider, **options: Any) -> None:
        # A subclass that calls this one has listed the write already.
        is_outermost = type(self) is kind
        name, shown = f"{kind.__name__}.after_run", {"source_id": self.source_id}
        with current_run().effect(name, shown) if is_outermost else nullcontext():
            await after_run(self, **options)

    kind.after_run = listed  # type: ignore[method-assign]
