"""The command that stores a change which needs no agent, such as one to state.

It is a run of its own, but for a change to artifacts during a run, which becomes a part of that.
"""

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.control.owner import Owner
from runcontrol_server.rules import admission, fields, finished, status
from runcontrol_server.stored.v1 import stored_pb2 as stored


async def append(owner: Owner, command: stored.Command) -> stored.Reply:
    given, session = command.append, owner.session
    # A command that was forwarded to a replica which then died is sent again.
    if record := await owner.runs.find(given.run.run_id):
        return stored.Reply(run=record)
    only_artifacts = bool(given.items) and all(
        item.WhichOneof("kind") in ("artifact", "deleted_artifact") for item in given.items
    )
    active = session.active if only_artifacts and not owner.line else None
    if session.run_under_way and not (active and status.may_work(active.record.run)):
        raise admission.busy(session.run_under_way)
    if session.summary.pending:
        raise Refused("SESSION_BUSY", "The session is being rewound")
    state, artifacts = await owner.ledger.values(owner.address)
    for item in given.items:
        if item.HasField("state"):
            fields.state_fits("state", state, item.state.set_json)
        elif item.HasField("artifact"):
            if latest := artifacts.get(item.artifact.file.name):
                item.artifact.version = stored.Artifact.FromString(latest).version + 1
            elif len(artifacts) >= limits.ARTIFACTS:
                raise invalid("artifact", f"would take the session past {limits.ARTIFACTS} artifacts")
    if active:
        if active is not session.active:
            raise admission.busy(active.record.run.run_id)
        finished.change_artifacts(session, active, given)
        return stored.Reply(run=active.record)
    if owner.line:
        await owner.line.disconnect("The session's state or artifacts were changed")
    record = finished.add(session, given)
    owner.replica.holdings.note_run(owner.journal, record)
    return stored.Reply(run=record)
