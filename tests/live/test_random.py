"""Random commands race with a call's exchanges."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import error_info, kind
from tests.live.agents import PCM, script
from tests.live.support import Call

STEPS = [
    ["say", "Word"],
    ["hear", "Sound"],
    ["call", "add", {"a": 1, "b": 2}],
    ["play", 3, 640, PCM],
    ["spend", 1],
]


def speak(call, chance, progress):
    for number in range(40):
        call.send(text=script(["set", "n", number], *chance.choices(STEPS, k=chance.randrange(4))))
        call.audio(bytes(640))
        if chance.random() < 0.2:
            call.signal("SPEECH_STARTED")
        progress.wait(chance.random() / 50)


def interfere(api, session, chance, done):
    while not done.wait(chance.random() / 10):
        try:
            if chance.random() < 0.6:
                api.Cancel(session_id=session, rewind=chance.random() < 0.3, after_step=chance.random() < 0.3)
            elif head := api.session(session).head_run_id:
                api.Rewind(session_id=session, before_run_id=head)
        except grpc.RpcError as error:
            assert error_info(error).reason == "RUN_NOT_LATEST"


@pytest.mark.parametrize("seed", range(3))
def test_every_exchange_ends_once_and_the_agent_sees_the_ledgers_history(server, api, session, seed):
    done, logged = threading.Event(), len(server.log)
    with Call(api, session, settings={"serial": seed % 2}) as call, ThreadPoolExecutor() as pool:
        interference = pool.submit(interfere, api, session, random.Random(seed), done)
        speak(call, random.Random(seed), done)
        done.set()
        interference.result()
        call.send(text=script(["unprompted"], ["look"]))
        seen = json.loads(call.until("custom").value_json)
        call.done_sending()
        call.finish()
    assert seen["history"] == [message.text for message in api.messages(session)]
    assert seen["state"] == api.state(session)
    assert [event.sequence for event in call.events] == list(range(1, len(call.events) + 1))
    bounds = [kind(event) for event in call.events if kind(event) in ("run_accepted", "run_ended")]
    assert bounds == ["run_accepted", "run_ended"] * (len(bounds) // 2)
    asked = [json.loads(text)[0][2] for event in call.events if (text := event.run_accepted.text)]
    assert asked == list(range(40))
    assert pb.RUN_STATUS_FAILED not in {event.run_ended.status for event in call.events}
    assert "Traceback" not in server.log[logged:]
