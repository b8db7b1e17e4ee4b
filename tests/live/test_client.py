"""The Python clients' live calls, their buffer, and the example."""

import asyncio
import random
import struct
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


def write_wav(path):
    sound = random.Random(1).randbytes(6400)
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(sound)
    return sound


def wav_file(encoding, channels, width, data, *, extensible=False, piped=False):
    block = channels * width
    description = struct.pack(
        "<HHIIHH", 0xFFFE if extensible else encoding, channels, 44_100, 44_100 * block, block, 8 * width
    )
    description += struct.pack("<HHIH14x", 22, 8 * width, 0, encoding) * extensible
    size = 0xFFFFFFFF if piped else len(data)
    chunks = b"fmt " + struct.pack("<I", len(description)) + description + b"LIST\3\0\0\0abc\0"
    chunks += b"data" + struct.pack("<I", size) + data + b"id3 \2\0\0\0ab" * (not piped)
    return b"RIFF" + struct.pack("<I", len(chunks) + 4) + b"WAVE" + chunks


@pytest.mark.parametrize(
    "file",
    [
        wav_file(1, 2, 2, struct.pack("<6h", 0, 0, 16000, 16768, -32768, -32768)),
        wav_file(1, 1, 1, bytes([128, 192, 0]), piped=True),
        wav_file(1, 1, 3, bytes([9, 0, 0, 9, 0, 64, 9, 0, 128]), extensible=True),
        wav_file(1, 1, 4, struct.pack("<3i", 0, 2**30, -(2**31))),
        wav_file(3, 1, 4, struct.pack("<3f", 0, 0.5, -1.2)),
        wav_file(3, 2, 8, struct.pack("<6d", 0, 0, 0.25, 0.75, -1, -1), extensible=True),
    ],
    ids=["stereo", "8 bits through a pipe", "24 bits", "32 bits", "floats", "stereo doubles"],
)
def test_wav_files_are_sent_as_one_channel_of_16_bits(client, tmp_path, file):
    (tmp_path / "in.wav").write_bytes(file)
    with client.live(agent="agent") as call:
        call.send_wav(tmp_path / "in.wav")
        media = next(response.media for response in call if response.HasField("media"))
    assert (struct.unpack("<3h", media.data), media.media_type) == (
        (0, 16384, -32768),
        "audio/pcm;rate=44100",
    )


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
    (tmp_path / "phone.wav").write_bytes(wav_file(7, 1, 1, bytes(8)))
    (tmp_path / "cut.wav").write_bytes(wav_file(1, 1, 2, b"")[:30])
    (tmp_path / "song.mp3").write_bytes(b"ID3" * 20)
    with client.live(agent="agent") as call:
        with pytest.raises(ValueError, match="compressed"):
            call.send_wav(tmp_path / "phone.wav")
        with pytest.raises(ValueError, match="incomplete"):
            call.send_wav(tmp_path / "cut.wav")
        with pytest.raises(ValueError, match="not a WAV"):
            call.send_wav(tmp_path / "song.mp3")
        with pytest.raises(ValueError, match="limit"):
            call.send_image(bytes(9 * 2**20))
        with pytest.raises(ValueError, match="empty"):
            call.send_text(" ")
        with pytest.raises(ValueError, match="audio/"):
            call.send_audio(bytes(2), "pcm")
        call.done_sending()
        list(call)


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
