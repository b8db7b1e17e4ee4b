"""A live call on the generated stub, which reads only when it is told to."""

import json
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest

from runcontrol.v1 import live_pb2 as live
from runcontrol.v1 import run_control_pb2 as api
from tests.harness import ROOT, error_info, eventually, kind
from tests.live.agents import PCM, script

AGENTS = Path(__file__).with_name("agents.py")
TARGETS = f"{AGENTS}:agent", f"{AGENTS}:mute", f"{AGENTS}:clerk", f"{ROOT}/examples/parrot.py:parrot"


class Call:
    def __init__(self, stubs, session_id, *, agent="agent", settings=None, **fields):
        self.events, self.media, self.responses = [], [], []
        self._seen = 0
        self._requests = SimpleQueue()
        opening = api.LiveOpen(
            session_id=session_id, agent=agent, settings_json=json.dumps(settings or {}), **fields
        )
        self._requests.put(api.LiveRunRequest(open=opening))
        self.rpc = stubs.stub.LiveRun(iter(self._requests.get, None), timeout=60)

    def __enter__(self):
        self.until("live_changed")
        return self

    def __exit__(self, *_):
        self.rpc.cancel()
        self.done_sending()

    def send(self, **frame):
        self._requests.put(api.LiveRunRequest(frame=live.LiveFrame(**frame)))

    def audio(self, data):
        self.send(audio=live.Media(data=data, media_type=PCM))

    def signal(self, name):
        self.send(signal=f"LIVE_SIGNAL_{name}")

    def done_sending(self):
        self._requests.put(None)

    def read(self):
        response = next(self.rpc, None)
        if response is not None:
            self.responses.append(response)
            self.events += response.events
            self.media += [response.media] * response.HasField("media")
        return response

    def until(self, wanted):
        """Reads on to the next event of that kind, and gives its content."""
        while True:
            for event in self.events[self._seen :]:
                self._seen += 1
                if kind(event) == wanted:
                    return getattr(event, wanted)
            assert self.read() is not None, f"the stream ended first: {self.events[-1:]}"

    def exchange(self, *steps):
        """The ended run."""
        self.send(text=script(*steps))
        return self.until("run_ended")

    def hanging(self, *steps):
        """Gives the id of the worker's process."""
        self.send(text=script(*steps, ["hang"]))
        return int(self.until("custom").value_json)

    def look(self):
        self.send(text=script(["unprompted"], ["look"]))
        seen = json.loads(self.until("custom").value_json)
        self.until("run_ended")
        return seen

    def finish(self):
        while self.read() is not None:
            pass

    def refusal(self):
        """The ErrorInfo that it ends with. `error` is the whole status."""
        with pytest.raises(grpc.RpcError) as caught:
            self.finish()
        self.done_sending()
        self.error = caught.value
        return error_info(caught.value)

    def hang_up(self):
        self.signal("HANG_UP")
        self.finish()

    @property
    def was_cleared(self):
        return any(response.clear_media for response in self.responses)


def wait_for_writes(path):
    eventually(lambda: Path(path).exists() and Path(path).stat().st_size)


def has_stopped_writing(path, call):
    """A tool that lived would write during the exchanges that this waits for."""
    size = Path(path).stat().st_size
    for _ in range(3):
        call.look()
    return Path(path).stat().st_size == size
