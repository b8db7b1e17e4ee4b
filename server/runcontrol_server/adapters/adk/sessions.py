"""ADK's session service for one run: it holds that run's session, and writes to the ledger."""

from collections.abc import Callable
from typing import Any, NoReturn
from urllib.parse import quote

from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session, State
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse

from runcontrol_server.adapters.adk.credentials import Vault
from runcontrol_server.adapters.adk.history import ABORTED, History
from runcontrol_server.adapters.adk.open_calls import track
from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.agent import AgentError, Run, encodable


def only_this_session() -> NoReturn:
    raise AgentError("An ADK agent on RunControl can reach only the session that it runs in")


class SessionService(BaseSessionService):
    def __init__(self, run: Run, app_name: str, history: History, on_event: Callable[[Event], None]) -> None:
        self._run = run
        self.vault = Vault(run)
        self.open_calls = history.open_calls
        self.session = Session(
            id=run.session_id,
            app_name=app_name,
            # Tools and plugins key their own stores by it, so sessions without a user must not share one.
            user_id=run.user_id or f"anonymous-{run.session_id}",
            state=self._committed_state(),
            last_update_time=history.events[-1].timestamp if history.events else 0,
        )
        self.session.events = history.events
        for key in self.session.state:
            if key.startswith(State.TEMP_PREFIX):
                del run.state[key]
        self._history = history
        self._on_event = on_event
        self._mirror = StateMirror(run)
        self._scrubbed: dict[str, Event] = {}
        self._lending = False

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
        return [
            self._scrubbed.get(event.id, event) for event in events if event.invocation_id not in cancelled
        ]

    def write_state(self, delta: dict[str, Any]) -> dict[str, Any]:
        """Gives the part that may be stored. A tool's change comes as it ends, and again with its step."""
        lasting = {key: value for key, value in delta.items() if not key.startswith(State.TEMP_PREFIX)}
        public = self.vault.sift(encodable(lasting), self.session.state)
        self._mirror.update(public)
        return public

    async def append_event(self, session: Session, event: Event) -> Event:
        if session.id != self.session.id:
            only_this_session()
        if event.partial:
            return event
        # Half of a surrogate pair can be neither stored nor sent, and ADK goes on to use this very event.
        vars(event).update(vars(encodable(event)))
        if session is not self.session:
            await super().append_event(session, event.model_copy(deep=True))
        event = await super().append_event(self.session, event)
        # ADK would close a stopped run's calls as aborted, even those that finished. `History` knows better.
        if event.error_code == ABORTED and self._run.signal.aborted:
            return event
        stored = self.vault.scrub(event, self.write_state(event.actions.state_delta))
        if stored is not event:
            self._scrubbed[event.id] = stored
        self._run.record(stored.model_dump_json(exclude_none=True, fallback=str).encode())
        track(self.open_calls, stored, len(self._run.past))
        self._on_event(event)
        return event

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
