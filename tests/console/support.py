"""Sessions to look at."""

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from tests.agents.scripted import script

DETACHED = {"on_disconnect": rpc.ON_DISCONNECT_CONTINUE}


def said(api, session):
    return [message.text for message in api.messages(session) if message.role == pb.ROLE_USER]


def turns(api, session, *texts):
    return [api.run(session, text).run.run_id for text in texts]


def hanging(api, session, *steps, **fields):
    """A run that has taken these steps, and goes on until it is stopped."""
    stream = api.start(session, script(*steps, ["emit", "hanging"], ["hang"]), **fields)
    stream.until("custom")
    return stream


def enqueue(api, session, *texts, **fields):
    for text in texts:
        stream = api.start(session, text, on_busy=rpc.ON_BUSY_ENQUEUE, **DETACHED, **fields)
        stream.until("run_accepted")
        stream.call.cancel()
