"""Kills or pauses a run while one of its tools waits for a file, and has it go on."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from tests.conformance import tools
from tests.conformance.script import script
from tests.conformance.talk import call, has, said, until_all
from tests.providers import Call

killed_and_paused = pytest.mark.parametrize("how", ["kill", "pause"])


def wait(path):
    """The call at which `disturbed` acts. It is read-only, so it may be cut off."""
    return Call("look_for_file", {"path": f"{path}.go"})


def pause(talk, stream, path):
    """Lets what waits go on only once the stop has been accepted, and gives the run as it ends."""
    request = api.CancelRequest(session_id=talk.session, after_step=True)
    pausing = talk.api.stub.Cancel.future(request, timeout=60)
    stream.until("run_stopping")
    Path(f"{path}.go").touch()
    return pausing.result().run


def disturbed(talk, how, path, text="go", results=0, expect=pb.RUN_STATUS_COMPLETED, **fields):
    """Acts once something waits and the run has that many results. Gives the stream that ends the turn."""
    stream = talk.start(text, **fields)
    until_all(stream, has("waiting"), lambda _: len(stream.of("tool_result")) >= results)
    if how == "kill":
        (waiting,) = (event for event in stream.of("custom") if event.name == "waiting")
        os.kill(int(waiting.value_json), signal.SIGKILL)
        stream.until("run_continued")
        Path(f"{path}.go").touch()
        stream.run = stream.finish()
        assert stream.run.status == expect, stream.run
        return stream
    assert pause(talk, stream, path).status == pb.RUN_STATUS_CANCELLED
    return talk.run(expect=expect, proceed=True, streaming=fields.get("streaming"))


def steered_in_a_burst(talk):
    """Gives the user messages in the next prompt, after three have come in one model call."""
    hold = talk.until_model_hangs(talk.start(script([["hang"], call("note", path=os.devnull, line="a")])))
    steers = []
    for text in "one", "two", "three":
        steers.append(talk.start(text, on_busy=api.ON_BUSY_STEER))
        steers[-1].until("run_accepted")
    hold.release()
    assert steers[-1].finish().status == pb.RUN_STATUS_COMPLETED
    return said(talk.next_prompt(), "user")[1:-1]


def lingering(hosted):
    """An agent that waits, once its adapter has returned, for the file that its settings name."""

    async def run_agent(run):
        await hosted.run(run)
        await tools.wait_for_file(run.input.settings["until"])

    return replace(hosted, run=run_agent)


def constant(name):
    """A new function to mark, since a mark is set on the function itself."""

    def tool() -> str:
        return name

    tool.__name__ = name
    return tool
