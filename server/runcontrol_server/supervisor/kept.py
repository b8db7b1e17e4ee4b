"""The places that live calls keep while they are between two workers."""

from runcontrol_server.supervisor.claims import Claims
from runcontrol_server.supervisor.placement import Claim
from runcontrol_server.supervisor.states import LIVE
from runcontrol_server.supervisor.worker import Worker


class KeptPlaces:
    """When a claim of such a session ends, a spare takes its place before any queued claim can."""

    def __init__(self, claims: Claims) -> None:
        self._claims = claims
        # Both are by session key. A session is in one or the other.
        self._spares: dict[int, Claim] = {}
        self._in_use: dict[int, Claim] = {}

    def begin(self, claim: Claim) -> None:
        self._spares[claim.session_key] = claim

    def end(self, session_key: int) -> Claim | None:
        """Gives the spare, which is to be withdrawn."""
        self._in_use.pop(session_key, None)
        return self._spares.pop(session_key, None)

    def take_spare(self, session_key: int) -> Claim | None:
        if spare := self._spares.pop(session_key, None):
            self._in_use[session_key] = spare
        return spare

    def replace(self, claim: Claim) -> None:
        if self._in_use.get(claim.session_key) is claim:
            del self._in_use[claim.session_key]
            spare = self._spares[claim.session_key] = Claim(claim.tenant, claim.session_key)
            self._claims.add(spare)
            if claim.granted.done() and not claim.granted.cancelled():
                self._claims.grant(spare)

    def replace_those_that_left(self, worker: Worker) -> None:
        for session_key in self._in_use.keys() & worker.sessions.keys():
            claim = self._in_use[session_key]
            if claim.worker is worker and not (worker.state in LIVE and claim.ticket in worker.runs):
                self.replace(claim)
