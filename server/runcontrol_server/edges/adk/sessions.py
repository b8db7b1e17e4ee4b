"""The routes of sessions."""

import time
from contextlib import aclosing, suppress
from typing import Any
from uuid import uuid4

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.adapters.common import adk_rest
from runcontrol_server.contract import adk_ids, jsontext, limits
from runcontrol_server.contract.errors import Refused
from runcontrol_server.edges.adk import bodies, wire
from runcontrol_server.edges.adk.events import Events
from runcontrol_server.edges.adk.replies import Problem
from runcontrol_server.edges.adk.request import HOLDING_RUN, Request
from runcontrol_server.stored.v1 import stored_pb2 as stored

# The ids of the sessions that `adk eval` has made begin so, and ADK does not list those.
_EVALUATIONS = "adk-eval-session-", "___eval___session___"


def _lasting(state: dict[str, Any] | None) -> dict[str, Any]:
    return {key: value for key, value in (state or {}).items() if not key.startswith("temp:")}


async def _with_state(request: Request, session_id: str) -> pb.Session:
    getting = api.GetSessionRequest(session_id=session_id)
    return (await request.service.get_session(getting, request.caller)).session


async def _write(request: Request, session: pb.Session, *, with_events: bool = True) -> None:
    reply, state = request.reply, session.state_json.encode()
    fields = {
        "id": adk_ids.adk_id(request.app, request.user, session.session_id),
        "appName": request.app,
        "userId": request.user,
        "state": (
            wire.redacted(msgspec.json.decode(state))
            if wire.may_have_credentials(state)
            else msgspec.Raw(state)
        ),
        "lastUpdateTime": session.update_time.ToMicroseconds() / 1e6,
    }
    await reply.write(msgspec.json.encode(fields)[:-1] + b',"events":[')
    if with_events and session.head_run_id:
        separator = b""
        async with aclosing(Events(request.service, session.session_id, request.caller).read()) as events:
            async for _, event in events:
                await reply.write(separator + msgspec.json.encode(event))
                separator = b","
    await reply.write(b"]}")


async def get(request: Request) -> None:
    await _write(request, await _with_state(request, (await request.get_session()).session_id))


async def list_all(request: Request) -> None:
    listing = api.ListSessionsRequest(agent=request.app, user_id=request.user, page_size=limits.PAGE_SIZE)
    names: dict[str, None] = {}
    more = request.app in await request.apps()
    while more:
        page = await request.service.list_sessions(listing, request.caller)
        for session in page.sessions:
            id = adk_ids.adk_id(request.app, request.user, session.session_id)
            if not (id.startswith(_EVALUATIONS) or await request.only_holds_artifacts(session)):
                names[session.session_id] = None
        listing.page_token = page.next_page_token
        more = bool(page.next_page_token)
    await request.reply.write(b"[")
    separator = b""
    for name in reversed(names):
        # Of two sessions with one id, the paths lead to the one that is named APP/USER/ID.
        if adk_ids.session_id(request.app, request.user, name) in names:
            continue
        try:
            session = await _with_state(request, name)
        except Refused as error:
            if error.reason != "SESSION_NOT_FOUND":
                raise
        else:
            await request.reply.write(separator)
            await _write(request, session, with_events=False)
            separator = b","
    await request.reply.write(b"]")


async def create(request: Request) -> None:
    value = await request.json()
    body = bodies.checked(bodies.CreateSession, {} if value is None else value)
    if body.options:
        raise Problem(400, "Session options are not supported by the configured session service.")
    request.session = body.session_id or ""
    await _write(request, await new_session(request, body.state, body.events))


async def create_with_id(request: Request) -> None:
    state = await request.json()
    if not isinstance(state, dict | None):
        raise bodies.unprocessable("dict_type", ["body"], "Input should be a valid dictionary")
    await _write(request, await new_session(request, state))


async def new_session(
    request: Request, state: dict[str, Any] | None = None, events: list[dict[str, Any]] | None = None
) -> pb.Session:
    request.caller.must_write()
    await request.check_app()
    request.session = request.session.strip()
    taken = Problem(409, f"Session already exists: {request.session}")
    found = await request.find_stored() if request.session else None
    if found and not await request.only_holds_artifacts(found):
        raise taken
    state_json = jsontext.dumps(lasting) if (lasting := _lasting(state)) else ""
    if found:
        if events:
            raise Problem(409, "A session that has artifacts already cannot begin with events")
        beginning = stored.FinishedRun(run=pb.Run(run_id=f"p-{uuid4()}"))
        if state_json:
            beginning.items.add(state=pb.StateChanged(set_json=state_json))
        await request.append(found, beginning)
        return await _with_state(request, found.session_id)
    request.session = request.session or str(uuid4())
    if made := await _create(request, state_json, await _runs_of(request, events) if events else []):
        return made
    raise taken


async def holder_of_artifacts(request: Request) -> pb.Session:
    request.caller.must_write()
    if found := await request.find_stored():
        return found
    await request.check_app()
    made = await _create(request, "", [stored.FinishedRun(run=pb.Run(run_id=HOLDING_RUN))])
    if found := made or await request.find_stored():
        return found
    raise Problem(404, "Session not found")


async def _create(request: Request, state_json: str, runs: list[stored.FinishedRun]) -> pb.Session | None:
    """None if the name is taken."""
    creation = api.CreateSessionRequest(
        session_id=adk_ids.session_id(request.app, request.user, request.session),
        agent=request.app,
        user_id=request.user,
        state_json=state_json,
    )
    try:
        return (await request.service.create_session(creation, request.caller, runs)).session
    except Refused as error:
        if error.reason != "SESSION_EXISTS":
            raise
        return None


async def _runs_of(request: Request, events: list[dict[str, Any]]) -> list[stored.FinishedRun]:
    inquiry = msgspec.json.encode(adk_rest.Inquiry("events", events))
    refused, *runs = await request.service.inquire(request.app, inquiry, request.caller)
    if refused:
        refusal = msgspec.json.decode(refused, type=adk_rest.Refusal)
        raise Problem(refusal.status, refusal.detail)
    return [stored.FinishedRun.FromString(run) for run in runs]


async def delete(request: Request) -> None:
    request.caller.must_write()
    if session := await request.find_stored():
        deletion = api.DeleteSessionRequest(session_id=session.session_id)
        try:
            await request.service.delete_session(deletion, request.caller)
        except Refused as error:
            if error.reason != "SESSION_NOT_FOUND":
                raise
    await request.reply.write_json(None)


async def update(request: Request) -> None:
    delta = _lasting((await request.body(bodies.UpdateSession)).state_delta)
    session, run_id = await request.get_session(), f"p-{uuid4()}"
    event = wire.new_event(str(uuid4()), run_id, "user", time.time(), actions={"state_delta": delta})
    change = stored.FinishedRun(run=pb.Run(run_id=run_id))
    change.items.add(state=pb.StateChanged(set_json=jsontext.dumps(delta)))
    change.items.add(record=b"{}\n" + msgspec.json.encode(event))
    await request.append(session, change)
    await _write(request, await _with_state(request, session.session_id))


async def rewind(request: Request) -> None:
    invocation_id = (await request.body(bodies.RewindSession)).rewind_before_invocation_id
    request.caller.must_write()
    session = await request.get_session()
    await request.service.rewind(await _rewind_before(request, session, invocation_id), request.caller)
    await _write(request, await _with_state(request, session.session_id))


async def _rewind_before(request: Request, session: pb.Session, invocation_id: str) -> api.RewindRequest:
    name = session.session_id
    run = await _first_run_of(request, name, invocation_id)
    if not run.rewound:
        return api.RewindRequest(session_id=name, before_run_id=run.run_id)
    # ADK goes back to the moment before an invocation even if that has been rewound since.
    if run.previous_run_id:
        return api.RewindRequest(session_id=name, to_run_id=run.previous_run_id)
    async with aclosing(request.service.read_records(name, request.caller)) as items:
        first = await anext(items, None)
    first_id = first.run.run_id if isinstance(first, stored.RunRecord) else run.run_id
    return api.RewindRequest(session_id=name, before_run_id=first_id)


async def _first_run_of(request: Request, name: str, invocation_id: str) -> pb.Run:
    service, caller = request.service, request.caller
    # Most invocations have their run's id.
    with suppress(Refused):
        return (await service.run_record(name, invocation_id, caller)).run
    events = Events(service, name, caller)
    if run_id := await events.find(invocation_id):
        return (await service.run_record(name, run_id, caller)).run
    listing = api.ListRunsRequest(session_id=name, include_rewound=True, page_size=limits.PAGE_SIZE)
    oldest, more = None, True
    while more:
        page = await service.list_runs(listing, caller)
        for run in page.runs:
            if run.rewound and await events.find(invocation_id, run.run_id):
                oldest = run
        listing.page_token = page.next_page_token
        more = bool(page.next_page_token)
    if oldest is None:
        raise Problem(404, f"Invocation ID not found: {invocation_id}")
    return oldest
