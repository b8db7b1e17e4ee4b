"""A subscription's events as the responses of a stream, within the budget for responses."""

from math import inf

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.control.budget import Share
from runcontrol_server.control.streams.feed import Subscription
from runcontrol_server.ledger.rows import Batch


class Reader:
    """StartRunResponse and WatchResponse have the same fields, so it serves both."""

    def __init__(self, subscription: Subscription, share: Share, session_id: str, run_id: str) -> None:
        # Whether the last responses ended with a RunEnded.
        self.ended = False
        self._subscription = subscription
        self._share = share
        self._session_id = session_id
        self._run_id = run_id
        # The last event that it has given.
        self.after = 0
        self._key = self._run = 0

    def follow(self, key: int, run: int, after: int, replay: bool) -> None:
        self._key, self._run, self.after = key, run, after
        self._subscription.follow(key, run, after, replay)

    def close(self) -> None:
        self._subscription.close()
        self._share.release()

    async def next(self) -> list[bytes]:
        """All that is ready, in as few responses as fit. Call it when the last ones have been sent."""
        # A heartbeat follows large responses, since loops on their way keep each until the next one comes.
        if not self._share.size:
            while batches := await self._subscription.next():
                size = sum([len(batch.data) for batch in batches])
                if self._share.try_hold(size):
                    self.after, self.ended = batches[-1].last, bool(batches[-1].final)
                    return self._responses(batches)
                # The events are in the ledger, so they need not wait in memory.
                del batches
                self._share.release()
                await self._share.hold(size, inf)
                self.follow(self._key, self._run, self.after, replay=True)
        self._share.release()
        self.ended = False
        return [api.WatchResponse(session_id=self._session_id, run_id=self._run_id).SerializeToString()]

    def _responses(self, batches: list[Batch]) -> list[bytes]:
        """Concatenated messages are merged."""
        responses: list[list[bytes]] = []
        run, size = -1, 0
        for batch in batches:
            size += len(batch.data)
            if batch.run != run or size > limits.PAGE:
                run, size = batch.run, len(batch.data)
                responses.append(
                    [api.WatchResponse(session_id=self._session_id, run_id=batch.run_id).SerializeToString()]
                )
            responses[-1].append(batch.data)
        return [b"".join(parts) for parts in responses]
