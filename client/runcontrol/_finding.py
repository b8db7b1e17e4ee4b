"""The methods of both clients that find sessions, and that stop many runs at once."""

import warnings
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import TypedDict, Unpack

from runcontrol import errors
from runcontrol._connection import Connection
from runcontrol._operations import pages_of
from runcontrol.inputs import duration
from runcontrol.v1 import ledger_pb2 as ledger
from runcontrol.v1 import run_control_pb2 as api


class CancelOptions(TypedDict, total=False):
    agent: str | None
    user_id: str | None
    labels: Mapping[str, str] | None
    all: bool
    include_waiting: bool
    dry_run: bool
    rewind: bool
    keep_effects: bool
    after_step: bool
    grace: float | None
    reason: str


async def cancel_runs(connection: Connection, **options: Unpack[CancelOptions]) -> api.CancelRunsResponse:
    """Stops every queued or active run that matches all the filters, or with `all` every one.

    Runs that wait for input are left, unless `include_waiting` declines them. The other options are those of
    `cancel`. The response has the counts, among them that of the runs that may not have been stopped.
    """
    if unknown := options.keys() - CancelOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    agent, user_id, labels, grace = (
        options.get("agent"), options.get("user_id"), options.get("labels"), options.get("grace")
    )  # fmt: skip
    if not (agent or user_id or labels or options.get("all")):
        raise ValueError("name an agent, a user or a label, or ask for all")
    if "" in (agent, user_id):  # On the wire it would match everyone's runs.
        raise ValueError("the agent or the user is empty")
    request = api.CancelRunsRequest(
        agent=agent or "",
        user_id=user_id or "",
        labels=labels,
        all=options.get("all", False),
        include_waiting=options.get("include_waiting", False),
        dry_run=options.get("dry_run", False),
        rewind=options.get("rewind", False),
        keep_effects=options.get("keep_effects", False),
        after_step=options.get("after_step", False) and grace != 0,
        grace=duration("grace", grace),
        reason=options.get("reason", ""),
    )
    # Nothing here can tell how many runs there are. Pings notice a server that has vanished.
    response: api.CancelRunsResponse = await connection.call_until("CancelRuns", request, None)
    return response


def raise_if_failed(response: api.CancelRunsResponse) -> None:
    if response.failed_count:
        error = errors.of_reason(response.failure_reason, response.failure_message)
        stopped = response.queued_count + response.active_count + response.waiting_count
        error.add_note(f"{stopped} runs were stopped, and {response.failed_count} may not have been.")
        raise error


async def cancel_matching(connection: Connection, **options: Unpack[CancelOptions]) -> list[ledger.Run]:
    """Like `cancel_runs`, but returns the runs.

    If some cannot be stopped, the others still are, and then the first error is raised.
    """
    response = await cancel_runs(connection, **options)
    raise_if_failed(response)
    if response.truncated:
        warnings.warn("more runs matched than are returned; cancel_runs counts them all", stacklevel=2)
    return list(response.runs)


async def search_sessions(
    connection: Connection, query: str, *, agent: str = "", user_id: str = "", page_size: int = 0
) -> AsyncGenerator[Iterable[api.SessionMatch], None]:
    """The sessions whose id begins with the query, and then those that have all its words, newest first."""
    request = api.SearchSessionsRequest(query=query, agent=agent, user_id=user_id, page_size=page_size)
    async for page in pages_of(connection, "SearchSessions", request):
        if page.incomplete:
            warnings.warn("the server is still indexing, so matches may be missing", stacklevel=2)
        yield page.matches


async def list_inbox(
    connection: Connection, *, agent: str = "", user_id: str = "", page_size: int = 0
) -> AsyncGenerator[Iterable[ledger.Session], None]:
    """The sessions that wait for input, the longest wait first."""
    request = api.ListInboxRequest(agent=agent, user_id=user_id, page_size=page_size)
    async for page in pages_of(connection, "ListInbox", request):
        yield page.sessions


async def count_inbox(connection: Connection, *, agent: str = "", user_id: str = "") -> int:
    """How many sessions wait for input."""
    request = api.ListInboxRequest(agent=agent, user_id=user_id, page_size=1)
    response: api.ListInboxResponse = await connection.call("ListInbox", request)
    return response.total_count


async def set_title(connection: Connection, session_id: str, title: str) -> ledger.Session:
    """An empty title goes back to the one that the first message gives."""
    request = api.SetTitleRequest(session_id=session_id, title=title)
    response: api.SetTitleResponse = await connection.call("SetTitle", request)
    return response.session


async def get_caller(connection: Connection) -> api.GetCallerResponse:
    """Who the server takes this client to be, and what it may do."""
    response: api.GetCallerResponse = await connection.call("GetCaller", api.GetCallerRequest())
    return response
