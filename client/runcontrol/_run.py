"""One run as its caller sees it: start, follow, stop."""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Unpack

from runcontrol import _operations as operations
from runcontrol import errors
from runcontrol._connection import Connection, to_headers
from runcontrol._feed import Feed
from runcontrol.inputs import RunOptions, new_id, start_request
from runcontrol.result import Result
from runcontrol.signals import AbortController, AbortError, AbortSignal
from runcontrol.v1 import ledger_pb2 as ledger
from runcontrol.v1 import run_control_pb2 as api

# How long a caller who wants to stop waits for a server that has not yet accepted the run.
_ACCEPT_WAIT_SECONDS = 3.0
_ENDED_EARLY = "the stream ended before its run did"


def _valid_reason(reason: str) -> str:
    """A signal's reason can be any value, and the stop must not be refused because of it."""
    return str(reason or "")[:1000].encode(errors="replace").decode().replace("\0", "")


class RunCall:
    def __init__(self, connection: Connection, text: str, options: RunOptions) -> None:
        reconnect = connection.window(options.get("reconnect"))
        request = start_request(text, options, reconnect)
        self.feed = Feed(connection, request, reconnect, to_headers(options.get("metadata")))
        self.result = Result(ledger.Run(session_id=request.session_id, run_id=request.run_id))
        self.signal = options.get("signal") or AbortSignal()
        self.unread: deque[ledger.Event] = deque()
        self._connection = connection
        self._rewinds = request.on_disconnect == api.ON_DISCONNECT_REWIND
        self._keeps_effects = request.keep_effects
        self._continues = request.on_disconnect == api.ON_DISCONNECT_CONTINUE
        self._own_id = not options.get("run_id")
        self._entered = self._accepted = self._ended = self._left = False
        self._answered = AbortController()
        self._abort_handled: AbortController | None = None
        self._stopped: ledger.Run | None = None
        self._unlisten: Callable[[], None] = lambda: None

    async def enter(self) -> None:
        """Sends the request and waits for the server to accept it."""
        if self._entered:
            raise RuntimeError("a stream can be started only once")
        self._entered = True
        if self.signal.aborted:
            run, self._ended = self.result.run, True
            run.status, run.stop.reason = ledger.RUN_STATUS_CANCELLED, _valid_reason(self.signal.reason)
            run.stop.cause, run.stop.method = ledger.STOP_CAUSE_REQUESTED, ledger.STOP_METHOD_NOT_STARTED
            return
        if self.feed.cursor:  # A caller with a cursor is rejoining a run that was accepted earlier.
            self._accepted = True
            self._answered.abort()
        self._unlisten = self._connection.on_abort(self.signal, self._abort)
        try:
            await self.pull()
            self._accepted = True
        except BaseException as error:
            self._close()
            # The server may have accepted the run without our hearing of it, so it is stopped. That is
            # safe only for an id that was made here: one that the caller chose may name another's run.
            if self._own_id and not self._continues and not isinstance(error, Exception):
                with self._connection.shield(), contextlib.suppress(errors.RunControlError):
                    await self._stop_once()
            raise
        finally:
            self._answered.abort()

    async def pull(self) -> bool:
        """Adds the next events to `unread` and `result`. False once there are no more."""
        if self._ended:
            return False
        if self._left or not self._entered:
            raise RuntimeError("a stream can be read only inside its `with` block")
        response = await self.feed.next()
        if response is None:  # The caller's cursor was already past the run's end.
            run = await operations.get_run(self._connection, self.result.session_id, self.result.run_id)
            if not run.HasField("end_time"):
                raise errors.Unavailable(_ENDED_EARLY)
            self.result.run, self._ended = run, True
        elif events := response.events[:]:
            self.unread.extend(events)
            self.result.add_events(events)
            self._ended = events[-1].HasField("run_ended")
        return True

    async def drain(self) -> None:
        self.unread.clear()
        while await self.pull():
            self.unread.clear()

    def raise_if_failed(self) -> None:
        if self.result.run.status == ledger.RUN_STATUS_FAILED:
            raise errors.RunFailed(self.result)

    async def wait(self) -> Result:
        """Reads to the end, starting the run if nobody has."""
        if self._entered:
            await self.drain()
        else:
            await self.enter()
            try:
                await self.drain()
            except BaseException as error:
                await self.leave(error)
                raise
            await self.leave(None)
        self.raise_if_failed()
        return self.result

    async def cancel(
        self,
        *,
        rewind: bool,
        keep_effects: bool | None = None,
        after_step: bool = False,
        grace: float | None = None,
        reason: str,
    ) -> api.CancelResponse:
        response = await operations.cancel(
            self._connection,
            self.result.session_id,
            self.result.run_id,
            rewind=rewind,
            keep_effects=self._keeps_effects if keep_effects is None else keep_effects,
            after_step=after_step,
            grace=grace,
            reason=reason,
        )
        self._stopped = response.run
        if response.rewound.rewound_run_ids:
            self.result.rewound = response.rewound
        if self._ended:
            self.result.run = response.run
        return response

    async def leave(self, error: BaseException | None) -> None:
        """Does at once what `on_disconnect` says, and waits for it. Never hides `error`."""
        self._unlisten()
        try:
            with self._connection.shield():
                await self._stop_if_unfinished(
                    lost=isinstance(error, errors.Unavailable | errors.Unauthenticated)
                )
        except errors.RunControlError as failure:
            if error is None:
                raise
            error.add_note(f"Run {self.result.run_id} may not have stopped yet: {failure}")
        finally:
            self._close()

    async def _stop_if_unfinished(self, lost: bool) -> None:
        if not self._accepted:
            return
        # A run that ended unseen is rewound too, so that the outcome does not depend on timing.
        unfinished = not self._ended or (self._rewinds and bool(self.unread))
        if unfinished and (self.signal.aborted or not self._continues):
            if lost:  # Reconnecting has just failed, so it is not tried all over again.
                await self._stop_once()
                return
            await self._stop(self.signal.reason)
            # Repeating StartRun could start the run afresh, were its session deleted meanwhile.
            self.feed.request = api.WatchRequest(session_id=self.result.session_id, run_id=self.result.run_id)
            with contextlib.suppress(errors.RunControlError):  # The run has stopped, whatever fails now.
                await self.drain()
        if self._ended:
            await self.feed.finish()
            if self._abort_handled:
                await self._connection.wait(self._abort_handled.signal)
        self.result.run = self._stopped or self.result.run

    async def _abort(self) -> None:
        self._abort_handled = AbortController()
        try:
            if not await self._connection.wait(self._answered.signal, _ACCEPT_WAIT_SECONDS):
                self.feed.close(AbortError(self.signal.reason))
            elif self._accepted and not self._ended:
                await self._stop(self.signal.reason)
        except Exception as error:
            self.feed.close(error)
        finally:
            self._abort_handled.abort()

    async def _stop(self, reason: str) -> None:
        # Each of these says that the run has ended already.
        with contextlib.suppress(errors.NotFound, errors.RunNotLatest):
            await self.cancel(rewind=self._rewinds, reason=_valid_reason(reason))

    async def _stop_once(self) -> None:
        request = api.CancelRequest(
            session_id=self.result.session_id,
            run_id=self.result.run_id,
            rewind=self._rewinds,
            keep_effects=self._keeps_effects,
            request_id=new_id(),
        )
        self.result.run = (await self._connection.call_once("Cancel", request, _ACCEPT_WAIT_SECONDS)).run

    def _close(self) -> None:
        self._left = True
        self._unlisten()
        self.feed.close()

    async def withdraw_from_race(self, reason: str) -> None:
        """For a losing run that ended by itself: declines its interrupts, or rewinds it if asked to."""
        waiting = self.result.run.status == ledger.RUN_STATUS_INPUT_REQUIRED
        if self._accepted and (waiting or (self._rewinds and not self.result.run.rewound)):
            await self._stop(reason)


class BaseStream:
    def __init__(self, call: RunCall) -> None:
        self._call = call

    @property
    def session_id(self) -> str:
        return self._call.result.session_id

    @property
    def run_id(self) -> str:
        return self._call.result.run_id

    @property
    def result(self) -> Result:
        """The run and what it has produced so far."""
        return self._call.result

    @property
    def cursor(self) -> int:
        """The sequence of the last event that was handed out. Watch after it to miss and repeat nothing."""
        unread = self._call.unread
        return unread[0].sequence - 1 if unread else self._call.feed.cursor


async def run(connection: Connection, text: str = "", **options: Unpack[RunOptions]) -> Result:
    """Runs the agent until it completes, needs input or is cancelled. Raises RunFailed if it fails."""
    # Nobody will read the tokens. A caller with a signal still wants them in a stopped run's result.
    if not (options.get("streaming") or options.get("signal")):
        options["streaming"] = "messages"
    return await RunCall(connection, text, options).wait()


async def resume(
    connection: Connection, *answers: ledger.ResumeEntry, **options: Unpack[RunOptions]
) -> Result:
    """Like `run`, with one answer for each open interrupt of `session_id` as the input."""
    if not answers:
        raise ValueError("give one answer for each open interrupt")
    options["resume"] = answers
    return await run(connection, **options)


async def proceed(connection: Connection, **options: Unpack[RunOptions]) -> Result:
    """Like `run`, but goes on with the turn that a stop or a failure left unfinished in `session_id`."""
    options["proceed"] = True
    return await run(connection, **options)


async def execute(connection: Connection, text: str = "", **options: Unpack[RunOptions]) -> Result:
    """Like `run`, but the server sends only the result. It takes no signal."""
    if options.get("signal"):
        raise TypeError("execute takes no signal: use run")
    reconnect = connection.window(options.get("reconnect"))
    start = start_request(text, options, reconnect)
    start.after_sequence, start.streaming = 0, start.streaming or api.STREAMING_MESSAGES
    headers = to_headers(options.get("metadata"))
    feed = Feed(connection, start, reconnect, headers)
    try:
        response = await connection.call_once("ExecuteRun", api.ExecuteRunRequest(start=start), None, headers)
    except (errors.Unavailable, errors.Unauthenticated) as error:
        if not (reconnect if isinstance(error, errors.Unavailable) else feed.outlasts_token):
            raise
        # Only a stream shows that the server is back, which gives the next break a whole window again.
        result = await _follow(feed)
    else:
        result = await _gather(connection, response)
    if result.status == "failed":
        raise errors.RunFailed(result)
    return result


async def _follow(feed: Feed) -> Result:
    result = Result(ledger.Run())
    with contextlib.closing(feed):
        while (response := await feed.next()) is not None:
            result.add_events(response.events)
    if not result.run.HasField("end_time"):
        raise errors.Unavailable(_ENDED_EARLY)
    return result


async def _gather(connection: Connection, response: api.ExecuteRunResponse) -> Result:
    result = Result(response.run)
    result.add_messages(response.messages)
    if response.next_page_token:
        rest = api.ListMessagesRequest(
            session_id=result.session_id,
            run_id=result.run_id,
            page_size=operations.LARGEST_PAGE,
            page_token=response.next_page_token,
        )
        async for page in operations.pages_of(connection, "ListMessages", rest):
            result.add_messages(page.messages)
    return result


async def race(
    connection: Connection, streams: Sequence[BaseStream], *, signal: AbortSignal | None = None
) -> Result:
    """Starts the streams together and returns the first to complete, once the others have stopped.

    Raises NoWinner if none completes.
    """
    if not streams:
        raise ValueError("a race needs at least one stream")
    reason = "another run won the race"
    calls = [stream._call for stream in streams]
    outcomes: list[Result | Exception] = [call.result for call in calls]
    completed: list[RunCall] = []
    over = AbortController()

    async def compete(place: int, call: RunCall) -> None:
        call.signal = AbortSignal.any([call.signal, over.signal, signal or AbortSignal()])
        try:
            await call.wait()
        except (errors.RunControlError, AbortError) as error:
            outcomes[place] = error
            return
        if call.result.run.status == ledger.RUN_STATUS_COMPLETED:
            completed.append(call)
            over.abort(reason)

    await connection.together([partial(compete, *entry) for entry in enumerate(calls)], over)
    if not completed:
        raise errors.NoWinner(outcomes)
    for call, outcome in zip(calls, outcomes, strict=True):
        if call is not completed[0] and isinstance(outcome, Result | errors.RunFailed):
            await call.withdraw_from_race(reason)
    return completed[0].result
