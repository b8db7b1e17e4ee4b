"""ADK's session service for one run: it holds that run's session, and writes to the ledger."""

import copy
from contextlib import nullcontext
from typing import Any, NoReturn, Protocol
from urllib.parse import quote

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from runcontrol_server.adapters.adk.credentials import Vault
from runcontrol_server.adapters.adk.history import History
from runcontrol_server.adapters.adk.journal import Journal
from runcontrol_server.adapters.adk.open_calls import ABORTED, track
from runcontrol_server.adapters.adk.records import Note
from runcontrol_server.adapters.adk.replay import Entry, Replay
from runcontrol_server.adapters.adk.served import Served
from runcontrol_server.adapters.adk.temp import TempState, lasting
from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.agent import AgentError, Run, adk_id, encodable


def only_this_session() -> NoReturn:
    raise AgentError("An ADK agent on RunControl can reach only the session that it runs in")


class Listener(Protocol):
    def on_event(self, event: Event) -> None:
        """A new event is being stored."""

    def on_played(self, event: Event) -> None:
        """An earlier attempt's event has been put back."""

    def on_repeat(self, event: Event) -> None:
        """Code that runs again has made an event that is already stored."""


class SessionService(BaseSessionService):
    def __init__(self, run: Run, served: Served, history: History, listener: Listener) -> None:
        self._run = run
        self.vault = Vault(run)
        self.temp = TempState(run)
        self.journal = Journal(run)
        self.replay = Replay(run)
        self.replay.restore = self._restore
        self.open_calls = history.open_calls
        self.session = Session(
            id=adk_id(run.agent, run.user_id, run.session_id),
            app_name=served.runner.app_name,
            # Tools and plugins key their own stores by it, so sessions without a user must not share one.
            user_id=run.user_id or f"anonymous-{run.session_id}",
            state=self._committed_state(),
            last_update_time=history.events[-1].timestamp if history.events else 0,
        )
        self.session.events = history.events
        self._history = history
        self._listener = listener
        self._mirror = StateMirror(run)
        self._scrubbed: dict[str, Event] = {}
        self._lending = False
        self._served = served
        # The keys whose values from before the task are recorded.
        self._changed_keys: set[str] = set()
        # The keys that someone else has set since an earlier attempt did.
        self._overtaken_keys: set[str] = set()
        self._take_callers_temp_state()
        if run.attempts:
            self._wind_state_back()

    def _take_callers_temp_state(self) -> None:
        given = {key: value for key, value in self.session.state.items() if key.startswith(State.TEMP_PREFIX)}
        if given:
            with self._run.together():
                self.journal.write(Note("state", temp=self.temp.keep(given), data={}))
                for key in given:
                    del self._run.state[key]

    def _wind_state_back(self) -> None:
        state = self.session.state
        written: dict[str, Any] = {}
        for entry in self.replay.entries:
            # If a value is gone, the attempt fails before it has done anything.
            self.temp.values(entry.note.temp)
            if entry.event and not entry.note.private:
                written |= entry.event.actions.state_delta
        self._overtaken_keys = {key for key, value in written.items() if state.get(key) != value}
        for old_values in self.replay.data("state"):
            self._changed_keys.update(old_values)
            for key in old_values.keys() & written.keys() - self._overtaken_keys:
                if old_values[key]:
                    (state[key],) = old_values[key]
                else:
                    state.pop(key, None)

    def _restore(self, entry: Entry) -> None:
        event = entry.event
        if entry.note.private:
            return
        self.session.state.update(self.temp.values(entry.note.temp))
        if event is None:
            return
        changes = copy.deepcopy(event.actions.state_delta)
        self.session.state.update({key: changes[key] for key in changes.keys() - self._overtaken_keys})
        if not event.partial:
            self.session.events.append(event)
            track(self.open_calls, event, len(self._run.past))
            # The error of a node that failed stays in the session, but the node runs again.
            if entry.note.kind == "step" or not event.error_code:
                self._listener.on_played(event)

    def lend(self) -> Session:
        """The next `get_session`, which is the runner's, gives the session itself rather than a copy."""
        self._lending = True
        return self.session

    def owner(self) -> str:
        """Whose memories and credentials these are, among all tenants."""
        run = self._run
        # The first event's id tells the session from a deleted one that had its name.
        first = self.session.events[0].id if self.session.events else ""
        if not run.user_id:
            return f"{quote(run.tenant, safe='')}/session/{run.session_id}/{first}"
        # The bare id finds what `adk api_server` stored. With a slash, it could spell another owner's name.
        if not run.tenant and "/" not in run.user_id:
            return run.user_id
        return f"{quote(run.tenant, safe='')}/user/{run.user_id}"

    def memorable(self, events: list[Event]) -> list[Event]:
        """Without credentials, and without the runs that were cancelled."""
        cancelled = self._history.cancelled_invocations()
        return [self.as_stored(event) for event in events if event.invocation_id not in cancelled]

    def as_stored(self, event: Event) -> Event:
        return self._scrubbed.get(event.id, event)

    def write_state(self, delta: dict[str, Any]) -> dict[str, Any]:
        """Gives the part that may be stored. A tool's change comes as it ends, and again with its step."""
        public, state = self.storable(delta), self._run.state
        if self._served.reruns_code and (keys := public.keys() - self._changed_keys):
            self._changed_keys |= keys
            # A key that had no value has an empty list.
            self.journal.write(
                Note("state", data={key: [state[key]] if key in state else [] for key in keys})
            )
        self._mirror.update(public)
        return public

    def storable(self, delta: dict[str, Any]) -> dict[str, Any]:
        return self.vault.sift(encodable(lasting(delta)), self.session.state)

    def store_private(self, event: Event) -> None:
        """Takes an event of an agent under an AgentTool, which has a session service of its own."""
        delta = event.actions.state_delta
        stored = self.vault.scrub(encodable(event), self.storable(delta))
        if on_stored := self.journal.store(stored, self.temp.keep(delta)):
            on_stored()

    async def append_event(self, session: Session, event: Event) -> Event:
        if session.id != self.session.id:
            only_this_session()
        if event.partial or self.replay.has_played(event):
            return event
        # Half of a surrogate pair can be neither stored nor sent, and ADK goes on to use this very event.
        vars(event).update(vars(encodable(event)))
        temp = self.temp.keep(event.actions.state_delta)
        if session is not self.session:
            await super().append_event(session, event.model_copy(deep=True))
        if self._is_repeat(event):
            self._listener.on_repeat(event)
            return event
        event = await super().append_event(self.session, event)
        # ADK would close a stopped run's calls as aborted, even those that finished. `History` knows better.
        if event.error_code == ABORTED and self._run.signal.aborted:
            return event
        with nullcontext() if self._can_wait(event) else self._run.together():
            stored = self.vault.scrub(event, self.write_state(event.actions.state_delta))
            if stored is not event:
                self._scrubbed[event.id] = stored
            on_stored = self.journal.store(stored, temp)
            track(self.open_calls, stored, len(self._run.past))
            self._listener.on_event(event)
        if on_stored:
            on_stored()
        return event

    def _can_wait(self, event: Event) -> bool:
        """A group is sent at once. That is needless for an event that a later attempt can make by itself."""
        if event.author == "user":
            return not self._served.screens_input
        parts = (event.content and event.content.parts) or ()
        only_has_calls = bool(parts) and all(part.function_call or part.function_response for part in parts)
        return only_has_calls and not (self._served.checks_events or event.actions.state_delta)

    def _is_repeat(self, event: Event) -> bool:
        if not self.replay.expects_repeats or self.journal.expects(event):
            return False
        return self.replay.is_repeat(self.vault.scrub(event, self.storable(event.actions.state_delta)))

    async def get_session(
        self, *, session_id: str, config: GetSessionConfig | None = None, **_: Any
    ) -> Session | None:
        """As with ADK's own services, the copy lacks the changes to state that are not yet committed."""
        if session_id != self.session.id:
            return None
        if self._lending:
            self._lending = False
            return self.session
        config = config or GetSessionConfig()
        events = [event for event in self.session.events if event.timestamp >= (config.after_timestamp or 0)]
        if config.num_recent_events is not None:
            events = events[max(len(events) - config.num_recent_events, 0) :]
        return self.session.model_copy(update={"events": events, "state": self._committed_state()})

    async def list_sessions(self, **_: Any) -> ListSessionsResponse:
        return ListSessionsResponse(
            sessions=[self.session.model_copy(update={"events": [], "state": self._committed_state()})]
        )

    async def create_session(self, **_: Any) -> Session:
        only_this_session()

    async def delete_session(self, **_: Any) -> None:
        only_this_session()

    def _committed_state(self) -> dict[str, Any]:
        return self._run.state.snapshot() | self.vault.state
