"""The SetTitle command."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.control.owner import Owner
from runcontrol_server.rules import titles
from runcontrol_server.stored.v1 import stored_pb2 as stored


async def set_title(owner: Owner, command: stored.Command) -> api.CancelResponse:
    session, title = owner.session, command.set_title.title
    if title != titles.own(session.public):
        titles.set_own(session.summary, title)
        # The event is also the fence against another replica that changes the summary.
        event = pb.TitleSet(title=session.public.title, requested_by=command.requested_by)
        session.emit(None, pb.Event(title_set=event))
        session.touch()
    return api.CancelResponse(session=session.public)
