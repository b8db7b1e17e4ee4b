"""The callers who wait for a request that is stored in their session to be carried out."""

import asyncio

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.stored.v1 import stored_pb2 as stored

# It is set once the answer is durable. None means that the request has to be made anew.
LaterAnswer = asyncio.Future[api.CancelResponse | None]


class LaterAnswers:
    def __init__(self) -> None:
        self._waiting: list[tuple[stored.Pending, LaterAnswer]] = []

    def expect(self, pending: stored.Pending) -> LaterAnswer:
        answer: LaterAnswer = asyncio.get_running_loop().create_future()
        self._waiting.append((stored.Pending.FromString(pending.SerializeToString()), answer))
        return answer

    def take(self, pending: stored.Pending | None) -> list[LaterAnswer]:
        """Those that wait for this request, or with None all of them."""
        taken = [answer for waiting, answer in self._waiting if pending in (None, waiting)]
        self._waiting = [entry for entry in self._waiting if entry[1] not in taken]
        return taken
