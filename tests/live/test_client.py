"""The Python clients' live calls, their buffer, and the example."""

import asyncio
import random
import subprocess
import sys
import wave
from types import SimpleNamespace

import pytest

from runcontrol import AsyncClient, Client, backlog, errors
from runcontrol.backlog import Backlog
from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import ROOT, kind
from tests.live.agents import PCM, script


@pytest.fixture(scope="module")
def client(server):
    with Client(server.address) as client:
        yield client


def write_wav(path, channels=1):
    sound = random.Random(1).randbytes(6400)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, 16_000, 0, "NONE", ""))
        file.writeframes(sound)
    return sound


def test_the_example_sends_a_wav_file_and_saves_the_answer(server, tmp_path):
    sound = write_wav(tmp_path / "in.wav")
    command = sys.executable, ROOT / "examples/parrot.py", "in.wav", "out.wav", server.address
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert printed == "you: (10 frames of sound)\nparrot: Here is what you said.\n"
    with wave.open(str(tmp_path / "out.wav")) as file:
        assert file.readframes(10**6) == sound


def test_leaving_the_block_stops_the_agent_and_frees_the_session(client):
    with client.live(agent="agent", labels={"a": "b"}) as call:
        call.send_text(script(["hang"]))
        next(response for response in call if "custom" in map(kind, response.events))
    (run,) = client.list_runs(call.session_id)
    assert (run.status, dict(run.labels)) == (pb.RUN_STATUS_CANCELLED, {"a": "b"})
    assert not client.get_session(call.session_id).live
    with pytest.raises(RuntimeError, match="no more frames"):
        call.send_text("Hello")


def test_errors_are_typed(client, tmp_path):
    with pytest.raises(errors.CannotGoLive), client.live(agent="mute"):
        pass
    with pytest.raises(errors.AgentFailed), client.live(agent="agent", settings={"at_once": "fail"}) as call:
        list(call)
    write_wav(tmp_path / "stereo.wav", channels=2)
    (tmp_path / "song.mp3").write_bytes(b"ID3" * 20)
    with client.live(agent="agent") as call:
        with pytest.raises(ValueError, match="one channel"):
            call.send_wav(tmp_path / "stereo.wav")
        with pytest.raises(ValueError, match="not a WAV"):
            call.send_wav(tmp_path / "song.mp3")
        with pytest.raises(ValueError, match="limit"):
            call.send_image(bytes(9 * 2**20))


def test_the_async_client_holds_a_call_and_cancels_in_it(server, tmp_path):
    sound = write_wav(tmp_path / "in.wav")

    async def until(call, wanted):
        responses = []
        async for response in call:
            responses.append(response)
            if wanted in map(kind, response.events):
                break
        return responses

    async def talk():
        async with AsyncClient(server.address) as client:
            async with client.live(agent="agent") as call:
                await call.send_wav(tmp_path / "in.wav")
                call.end_speech()
                assert b"".join(response.media.data for response in await until(call, "run_ended")) == sound
                call.send_text(script(["hang"]))
                await until(call, "custom")
                assert (await client.cancel(call.session_id)).stopped
                assert any(response.clear_media for response in await until(call, "run_ended"))
            assert not (await client.get_session(call.session_id)).live

    asyncio.run(talk())


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(backlog, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_reader_that_plays_a_burst_as_it_reads_loses_nothing(clock):
    frames = Backlog()
    for number in range(1500):
        frames.put_media(number, 640, PCM)
    for number in range(1500):
        assert frames.take() == number
        clock.now += 0.02


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_reader_is_never_far_behind_and_loses_only_media(clock, seed):
    chance, frames, taken, words = random.Random(seed), Backlog(), [], []
    for number in range(3000):
        clock.now += 0.02
        frames.put_media((number, "audio"), 640, PCM)
        if chance.random() < 0.05:
            words.append((number, "text"))
            frames.put(words[-1])
        if chance.random() < 0.4:
            taken.append(frames.take())
            assert taken[-1][1] == "text" or number - taken[-1][0] <= 101
    taken += iter(frames.take, None)
    assert taken == sorted(taken)
    assert [item for item in taken if item[1] == "text"] == words
    assert len(taken) - len(words) + frames.dropped == 3000
