"""The methods of both clients. One that iterates yields whole pages here, which the clients flatten."""

import contextlib
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, NamedTuple

from runcontrol import errors
from runcontrol._connection import Connection, Retries
from runcontrol._feed import Feed
from runcontrol.history import message_of
from runcontrol.inputs import check_size, duration, enum_name, new_id, to_json
from runcontrol.result import Status
from runcontrol.signals import AbortSignal
from runcontrol.v1 import ledger_pb2 as ledger
from runcontrol.v1 import run_control_pb2 as api

# For a call that reads every page. The server folds an active run's events again for each one.
LARGEST_PAGE = 1000


class Transcript(NamedTuple):
    messages: list[ledger.Message]
    last_sequence: int


async def cancel(
    connection: Connection,
    session_id: str,
    run_id: str = "",
    *,
    rewind: bool = False,
    keep_effects: bool = False,
    after_step: bool = False,
    grace: float | None = None,
    reason: str = "",
    request_id: str = "",
) -> api.CancelResponse:
    """Stops a run, or whatever the session is doing, and returns once it has stopped.

    With `after_step`, the step under way may finish, for at most `grace` seconds if that is given.
    With `rewind`, it also waits for the turn's undo actions, unless `keep_effects` skips them.
    """
    request = api.CancelRequest(
        session_id=session_id,
        run_id=run_id,
        rewind=rewind,
        keep_effects=keep_effects,
        # On the wire, a grace of zero would set no limit on the step.
        after_step=after_step and grace != 0,
        grace=duration("grace", grace),
        reason=reason,
        request_id=request_id or new_id(),
    )
    # Nothing here can tell how long a step or a rewind takes. Pings notice a server that has vanished.
    is_open_ended = (after_step and grace is None) or rewind
    timeout = None if is_open_ended else connection.timeout + (grace or 0)
    response: api.CancelResponse = await connection.call_until("Cancel", request, timeout)
    return response


async def rewind(
    connection: Connection,
    session_id: str,
    *,
    before: str | None = None,
    to: str | None = None,
    last: int | None = None,
    undo_run_id: str | None = None,
    keep_effects: bool = False,
    expected_head_run_id: str | None = None,
    dry_run: bool = False,
    reason: str = "",
    request_id: str = "",
) -> api.RewindResponse:
    """Puts the session back to `before` a run, `to` a run, or to before its `last` turns.

    It waits for the undo actions of the runs that it takes back, unless `keep_effects` skips them.
    `undo_run_id` leaves the head, and runs those actions of a rewound run that have failed or were kept.
    """
    if (before, to, last, undo_run_id).count(None) != 3:
        raise ValueError("give exactly one of before, to, last and undo_run_id")
    if last is not None:
        head = (await get_session(connection, session_id)).head_run_id
        before = await _turn_start(connection, session_id, head, last)
        # The turns were counted from this head, so they are the wrong ones under another.
        expected_head_run_id = head if expected_head_run_id is None else expected_head_run_id
    request = api.RewindRequest(
        session_id=session_id,
        expected_head_run_id=expected_head_run_id,
        dry_run=dry_run,
        keep_effects=keep_effects,
        reason=reason,
        request_id=request_id or new_id(),
    )
    if before is not None:
        request.before_run_id = before
    elif to is not None:
        request.to_run_id = to
    elif undo_run_id is not None:
        request.undo_run_id = undo_run_id
    timeout = connection.timeout if dry_run else None
    response: api.RewindResponse = await connection.call_until("Rewind", request, timeout)
    return response


async def _turn_start(connection: Connection, session_id: str, run_id: str, turns: int) -> str:
    if turns < 1:
        raise ValueError(f"last must be at least 1, not {turns}")
    for counted in range(turns):
        if not run_id:
            raise errors.RunNotFound(f"cannot rewind {turns} of the session's {counted} turns")
        run = await get_run(connection, session_id, run_id)
        if run.turn_run_id != run.run_id:
            run = await get_run(connection, session_id, run.turn_run_id)
        run_id = run.previous_run_id
    return run.run_id


async def watch(
    connection: Connection,
    session_id: str,
    run_id: str = "",
    *,
    after_sequence: int = 0,
    reconnect: float | None = None,
    signal: AbortSignal | None = None,
) -> AsyncGenerator[Iterable[tuple[str, ledger.Event]], None]:
    """Replays and then follows the ledger, as (run id, event), until the run ends or `signal` aborts.

    It never stops a run.
    """
    request = api.WatchRequest(session_id=session_id, run_id=run_id, after_sequence=after_sequence)
    feed = Feed(connection, request, connection.window(reconnect))
    async with contextlib.aclosing(feed.responses(signal)) as responses:
        async for response in responses:
            owner = response.run_id
            yield [(owner, event) for event in response.events]


async def rewinds_before(connection: Connection, session_id: str, run_id: str) -> list[ledger.Rewound]:
    """The rewinds that made way for a run, such as an edit's own, with what became of their effects.

    They are those made while it waited to start, or else one made just before it was accepted.
    If the run is still waiting, so does this call.
    """
    async with contextlib.aclosing(_events(connection, session_id, run_id)) as events:
        accepted = (await anext(events))[1].sequence
    earlier: list[ledger.Rewound] = []
    later: list[ledger.Rewound] = []
    # A rewind is an event of the session, so the run's own stream does not have it.
    async with contextlib.aclosing(_events(connection, session_id, after=max(0, accepted - 2))) as events:
        async for owner, event in events:
            if event.HasField("rewound"):
                (later if event.sequence > accepted else earlier).append(event.rewound)
            elif owner == run_id and event.sequence > accepted:
                break
    return later or earlier


async def _events(
    connection: Connection, session_id: str, run_id: str = "", after: int = 0
) -> AsyncGenerator[tuple[str, ledger.Event], None]:
    async with contextlib.aclosing(watch(connection, session_id, run_id, after_sequence=after)) as pages:
        async for page in pages:
            for entry in page:
                yield entry


async def release_queue(connection: Connection, session_id: str) -> ledger.Session:
    """Lets a queue that a cancel or a rewind put on hold go on."""
    return await _change_session(connection, "ReleaseQueue", api.ReleaseQueueRequest(session_id=session_id))


async def get_run(connection: Connection, session_id: str, run_id: str) -> ledger.Run:
    """One run, rewound or not."""
    request = api.GetRunRequest(session_id=session_id, run_id=run_id)
    response: api.GetRunResponse = await connection.call("GetRun", request)
    return response.run


async def list_runs(
    connection: Connection,
    session_id: str = "",
    *,
    status: Status | None = None,
    agent: str = "",
    user_id: str = "",
    labels: Mapping[str, str] | None = None,
    include_rewound: bool = False,
    ended: bool = False,
    waiting: bool = False,
    with_sessions: bool = False,
    page_size: int = 0,
) -> AsyncGenerator[Iterable[ledger.Run], None]:
    """The runs of one session or of all, newest first.

    `ended` gives those that have ended, the latest to end first, and `waiting` those that still wait.
    `with_sessions` fills in each run's `session_title`, `queue_held` and `waiting`.
    """
    request = api.ListRunsRequest(
        session_id=session_id,
        status=enum_name("status", status, ledger.RunStatus.keys(), "RUN_STATUS_"),
        agent=agent,
        user_id=user_id,
        labels=labels,
        include_rewound=include_rewound,
        ended=ended,
        waiting=waiting,
        with_sessions=with_sessions,
        page_size=page_size,
    )
    async for page in pages_of(connection, "ListRuns", request):
        yield page.runs


async def list_messages(
    connection: Connection,
    session_id: str,
    run_id: str = "",
    *,
    newest_first: bool = False,
    page_size: int = 0,
) -> AsyncGenerator[Iterable[ledger.Message], None]:
    """The conversation as the agent's next run will see it, or the messages of one run."""
    request = api.ListMessagesRequest(
        session_id=session_id, run_id=run_id, newest_first=newest_first, page_size=page_size
    )
    async for page in pages_of(connection, "ListMessages", request):
        yield page.messages


async def transcript(connection: Connection, session_id: str) -> Transcript:
    """The whole conversation, and the sequence to watch after so as to miss and repeat nothing."""
    request = api.ListMessagesRequest(session_id=session_id, page_size=LARGEST_PAGE)
    pages = [page async for page in pages_of(connection, "ListMessages", request)]
    return Transcript([message for page in pages for message in page.messages], pages[0].last_sequence)


async def create_session(
    connection: Connection,
    session_id: str = "",
    *,
    agent: str = "",
    user_id: str = "",
    state: Mapping[str, Any] | None = None,
    messages: Iterable[ledger.Message | Mapping[str, Any]] = (),
    title: str = "",
) -> ledger.Session:
    """Makes a session with initial state and earlier messages. Starting a run makes an empty one."""
    request = api.CreateSessionRequest(
        session_id=session_id or new_id(),
        agent=agent,
        user_id=user_id,
        state_json="" if state is None else to_json(dict(state)),
        messages=[message_of(index, message) for index, message in enumerate(messages)],
        title=title,
    )
    check_size(request)
    return await _change_session(connection, "CreateSession", request)


async def get_session(connection: Connection, session_id: str) -> ledger.Session:
    """The session with its state."""
    request = api.GetSessionRequest(session_id=session_id)
    response: api.GetSessionResponse = await connection.call("GetSession", request)
    return response.session


async def list_sessions(
    connection: Connection, *, agent: str = "", user_id: str = "", page_size: int = 0
) -> AsyncGenerator[Iterable[ledger.Session], None]:
    """Sessions without their state, most recently changed first."""
    request = api.ListSessionsRequest(agent=agent, user_id=user_id, page_size=page_size)
    async for page in pages_of(connection, "ListSessions", request):
        yield page.sessions


async def fork_session(
    connection: Connection, session_id: str, *, at_run_id: str = "", new_session_id: str = ""
) -> ledger.Session:
    """Makes an independent session that continues from an ended run, by default the latest."""
    request = api.ForkSessionRequest(
        session_id=session_id, at_run_id=at_run_id, new_session_id=new_session_id or new_id()
    )
    return await _change_session(connection, "ForkSession", request)


async def delete_session(connection: Connection, session_id: str) -> None:
    """Stops the session's runs and erases it, rewound runs and blobs included."""
    request = api.DeleteSessionRequest(session_id=session_id)
    await connection.call_once("DeleteSession", request, connection.timeout)


def iter_blob(
    connection: Connection, session_id: str, blob: ledger.Blob | str
) -> AsyncGenerator[Iterable[bytes], None]:
    """The bytes of a file, an artifact or a large value, in chunks."""
    blob_id = blob if isinstance(blob, str) else blob.blob_id
    request = api.ReadBlobRequest(session_id=session_id, blob_id=blob_id)
    return chunks_of(connection, "ReadBlob", request, resumes=True)


async def read_blob(connection: Connection, session_id: str, blob: ledger.Blob | str) -> bytes:
    """The bytes of a file, an artifact or a large value."""
    return await joined(iter_blob(connection, session_id, blob))


async def list_agents(connection: Connection) -> list[api.Agent]:
    """The agents that the server hosts."""
    return list((await connection.call("ListAgents", api.ListAgentsRequest())).agents)


async def _change_session(connection: Connection, rpc: str, request: Any) -> ledger.Session:
    # These calls have no request id, so a retry could not tell its own effect from another's.
    session: ledger.Session = (await connection.call_once(rpc, request, connection.timeout)).session
    return session


async def pages_of(connection: Connection, rpc: str, request: Any) -> AsyncGenerator[Any, None]:
    while True:
        page = await connection.call(rpc, request)
        yield page
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


async def chunks_of(
    connection: Connection, rpc: str, request: Any, resumes: bool
) -> AsyncGenerator[Iterable[bytes], None]:
    """Unless it `resumes`, a call that breaks is repeated only before its first byte."""
    retries = Retries(connection, connection.reconnect)
    delivered = 0
    while True:
        reader = connection.open(rpc, request)
        received = 0
        try:
            while (response := await reader.read()) is not None:
                data = response.data
                received += len(data)
                if received > delivered:  # A repeated call starts again from the first byte.
                    fresh, delivered = data[delivered - received :], received
                    retries.reset()
                    yield (fresh,)
            return
        except errors.Unavailable as error:
            if delivered and not resumes:
                raise
            await retries.pause(error)
        finally:
            reader.cancel()


async def joined(chunks: AsyncGenerator[Iterable[bytes], None]) -> bytes:
    async with contextlib.aclosing(chunks) as pages:
        return b"".join([chunk async for page in pages for chunk in page])
