"""What the steps of an `agent.run` change in its session. A skipped step makes its changes again."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from agent_framework import AgentMiddleware, AgentSession, Message

from runcontrol_server.adapters.agent_framework.history import Json
from runcontrol_server.adapters.agent_framework.progress import Progress
from runcontrol_server.adapters.agent_framework.state import PublicState
from runcontrol_server.agent import clone

# Where the framework keeps a step that waits for an answer.
PAUSE_KEYS = {"tool_approval", "_function_invocation_budget_state", "_function_result_payload_budget"}


class SessionChanges:
    def __init__(
        self,
        progress: Progress | None = None,
        middleware: Iterable[Any] = (),
        public: PublicState | None = None,
    ) -> None:
        self._progress = progress or Progress(None)
        self._public = public
        # The agent's loop and its agent middleware run again, and so make their own changes again.
        self._left_out = PAUSE_KEYS | {
            getattr(member, "source_id", "") for member in middleware if isinstance(member, AgentMiddleware)
        }
        self._session: AgentSession | None = None
        self._has_begun = False
        self._under_way = 0
        # The state when the latest step began or ended. Of a history, only its length is noted.
        self._values: Json = {}
        self._lengths: dict[str, int] = {}
        # Parallel calls are skipped in another order than they ended in, so changes are numbered.
        self._number = 0
        self._numbers: dict[str, int] = {}

    def begin_step(self, session: AgentSession | None) -> None:
        self._session = session
        if session and self._public and not self._has_begun and self._progress.value.get("was_stopped"):
            self._public.restore(session.state)
        self._has_begun = True
        if not self._under_way:
            self._values, self._lengths = self._noted()
        self._under_way += 1

    def end_step(self) -> Json:
        """Stores the public state, and gives the other changes, to be kept with the step."""
        self._under_way -= 1
        if not self._session:
            return {}
        if self._public:
            self._public.store(self._session.state)
        before, lengths = self._values, self._lengths
        self._values, self._lengths = self._noted()
        changes = {
            "set": {key: value for key, value in self._values.items() if (key, value) not in before.items()},
            "removed": sorted(before.keys() - self._values.keys()),
            "saved": {
                key: [
                    message.to_dict()
                    for message in self._session.state[key]["messages"][lengths.get(key, 0) :]
                ]
                for key, length in self._lengths.items()
                if length > lengths.get(key, 0)
            },
        }
        if not any(changes.values()):
            return {}
        self._number += 1
        return {"session": {**changes, "number": self._number}}

    def repeat_step(self, session: AgentSession | None, kept: Json) -> None:
        """The public state already has what the code before the step has just done to it again."""
        if session and self._public and not self._under_way:
            self._public.restore(session.state)
        self._has_begun = True
        if not session or "session" not in kept:
            return
        changes, state = clone(kept["session"]), session.state
        number = changes["number"]
        self._number = max(self._number, number)
        values = AgentSession.from_dict({"session_id": "", "state": changes["set"]}).state
        for key in [*values, *changes["removed"]]:
            if self._numbers.get(key, 0) < number:
                self._numbers[key] = number
                _put(state, key, values)
        for key, saved in changes["saved"].items():
            history = state.setdefault(key, {})
            history["messages"] = [*history.get("messages", []), *map(Message.from_dict, saved)]

    def store_after_stop(self, session: AgentSession) -> None:
        """A stopped run keeps its state, which then has what the code before the first step did to it."""
        is_first = not self._progress.value.keys() & {"replies", "was_stopped"}
        if self._public and (self._has_begun or is_first):
            self._public.store(session.state)
        if self._has_begun:
            self._progress.update(was_stopped=True)

    def _noted(self) -> tuple[Json, dict[str, int]]:
        state = self._session.state if self._session and self._progress.is_kept else {}
        values: Json = {}
        lengths, holder = {}, AgentSession(session_id="-")
        for key, value in (self._public.private(state) if self._public else dict(state)).items():
            if key in self._left_out:
                continue
            if _is_history(value):
                lengths[key] = len(value["messages"])
                value = {name: member for name, member in value.items() if name != "messages"}
            holder.state = {key: value}
            # Only a session that the ledger keeps must be storable, which is checked when its agent ends.
            with suppress(TypeError, ValueError):
                values |= holder.to_dict()["state"]
        return values, lengths


def _is_history(value: Any) -> bool:
    messages = value.get("messages") if isinstance(value, dict) else None
    return isinstance(messages, list) and all(isinstance(message, Message) for message in messages[-1:])


def _put(state: dict[str, Any], key: str, values: dict[str, Any]) -> None:
    """A context provider's tools may hold the dict that it was given as its state, so that stays the same."""
    held = state.get(key)
    if key not in values:
        state.pop(key, None)
    elif isinstance(held, dict) and isinstance(values[key], dict):
        history = {"messages": held["messages"]} if _is_history(held) else {}
        held.clear()
        held.update(history | values[key])
    else:
        state[key] = values[key]
