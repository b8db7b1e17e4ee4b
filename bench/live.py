"""The delay that a server adds to a 20 ms frame of audio, with 20 calls at once to an ADK agent.

The Live API's stand-in sends each frame straight back, with the time at which it got it. So every call has
audio in both directions all the time. The delays of a direct connection to the stand-in are subtracted.
"""

import asyncio
import base64
import json
import ssl
import struct
import subprocess
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial

import grpc
import httpx
from websockets.asyncio.client import connect

from bench import servers
from bench.measure import cpu_seconds, percentile, print_table
from runcontrol.v1 import live_pb2
from runcontrol.v1 import run_control_pb2 as api
from runcontrol.v1.run_control_pb2_grpc import RunControlStub
from tests.harness import ROOT, new_id
from tests.providers import API_KEY
from tests.providers.live_reading import LIVE_MODEL

CALLS, FRAME_SECONDS, WARM_FRAMES, FRAMES = 20, 0.02, 100, 750
PCM, FRAME_BYTES, APP = "audio/pcm;rate=16000", 640, "talker"
_TIME = struct.Struct("d")


@contextmanager
def _echoing_model():
    """Gives the variables that lead to it."""
    command = [sys.executable, "-m", "tests.providers.live"]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())


def _blob(data):
    return {"mime_type": PCM, "data": base64.urlsafe_b64encode(data).decode()}


def _audio_in(content):
    inline = content.get("parts", [{}])[0].get("inlineData")
    return inline and base64.urlsafe_b64decode(inline["data"])


# Each kind of call gives a function that sends a frame, and one that gives the next message's audio, if any.


@asynccontextmanager
async def _direct(env):
    url = env["GOOGLE_GEMINI_BASE_URL"].replace("https", "wss")
    path = "/ws/google.ai.generativelanguage.v1alpha.GenerativeService.BidiGenerateContent"
    options = {"ssl": ssl.create_default_context(cafile=env["SSL_CERT_FILE"]), "proxy": None}
    async with connect(url + path, additional_headers={"x-goog-api-key": API_KEY}, **options) as socket:
        await socket.send(json.dumps({"setup": {"model": LIVE_MODEL}}))
        await socket.recv()

        async def receive():
            return _audio_in(json.loads(await socket.recv())["serverContent"]["modelTurn"])

        yield lambda data: socket.send(json.dumps({"realtime_input": {"audio": _blob(data)}})), receive


@asynccontextmanager
async def _run_live(address):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        session = (await http.post(f"http://{address}/apps/{APP}/users/u/sessions", json={})).json()["id"]
    url = f"ws://{address}/run_live?app_name={APP}&user_id=u&session_id={session}"
    async with connect(url, proxy=None, compression=None) as socket:

        async def receive():
            return _audio_in(json.loads(await socket.recv()).get("content", {}))

        yield lambda data: socket.send(json.dumps({"blob": _blob(data)})), receive


@asynccontextmanager
async def _live_run(address):
    async with grpc.aio.insecure_channel(address) as channel:
        call = RunControlStub(channel).LiveRun()
        await call.write(api.LiveRunRequest(open=api.LiveOpen(session_id=new_id(), agent=APP)))

        def send(data):
            media = live_pb2.Media(data=data, media_type=PCM)
            return call.write(api.LiveRunRequest(frame=live_pb2.LiveFrame(audio=media)))

        async def receive():
            return (await call.read()).media.data

        yield send, receive


async def _next_audio(receive):
    while not (audio := await receive()):
        pass
    return audio


async def _talk(send, receive, start, count):
    """The milliseconds that each frame took to the model, and from it."""

    async def speak():
        for index in range(count):
            await asyncio.sleep(start + index * FRAME_SECONDS - time.monotonic())
            await send(_TIME.pack(time.monotonic()).ljust(FRAME_BYTES, b"\0"))

    delays = []
    async with asyncio.timeout(count * FRAME_SECONDS + 60), asyncio.TaskGroup() as tasks:
        tasks.create_task(speak())
        for _ in range(count):
            audio = await _next_audio(receive)
            (sent,), (echoed,) = _TIME.unpack_from(audio), _TIME.unpack_from(audio, FRAME_BYTES)
            delays.append(((echoed - sent) * 1000, (time.monotonic() - echoed) * 1000))
    return delays


async def _measure(dial, pid=None):
    """The median and the 99th percentile each way, and the server's CPU time for a frame and its echo."""

    async def talk_in_all(count):
        # Callers do not keep time with each other, so their frames are spread over the 20 ms.
        starts = (time.monotonic() + FRAME_SECONDS * index / CALLS for index in range(CALLS))
        talks = (_talk(*call, start, count) for call, start in zip(calls, starts, strict=True))
        return [delay for delays in await asyncio.gather(*talks) for delay in delays]

    async with AsyncExitStack() as stack:
        calls = []
        for _ in range(CALLS):
            calls.append(await stack.enter_async_context(dial()))
            await _talk(*calls[-1], time.monotonic(), 1)
        await talk_in_all(WARM_FRAMES)
        before = cpu_seconds(pid) if pid else 0
        delays = await talk_in_all(FRAMES)
        cpu_ms = (cpu_seconds(pid) - before) * 1000 / len(delays) if pid else 0.0
    return [percentile(way, share) for way in zip(*delays, strict=True) for share in (0.5, 0.99)], cpu_ms


async def live():
    results = {}
    with _echoing_model() as env:
        direct, _ = await _measure(partial(_direct, env))
        for isolation in "process", "shared":
            options = "--isolation", isolation, "--http", "127.0.0.1:0"
            with servers.default_server(servers.ADK_AGENTS / APP, *options, env=env) as server:
                dials = {
                    "LiveRun": partial(_live_run, server.address),
                    "/run_live": partial(_run_live, server.http.removeprefix("http://")),
                }
                for name, dial in dials.items():
                    results[f"RunControl, {name}, {isolation}"] = await _measure(dial, server.process.pid)
        url, trust = env["GOOGLE_GEMINI_BASE_URL"], {"SSL_CERT_FILE": env["SSL_CERT_FILE"]}
        with servers.adk(APP, url, **trust) as peer:
            results["adk api_server"] = await _measure(
                partial(_run_live, peer.address.split("/")[0]), peer.pid
            )
    rows = [["A direct connection (subtracted below)", *direct, ""]]
    for name, (delays, cpu_ms) in results.items():
        rows.append([name, *(delay - base for delay, base in zip(delays, direct, strict=True)), cpu_ms])
    header = ["", "To the model, median", "p99", "From it, median", "p99", "CPU for both"]
    print_table(f"Milliseconds added to a frame, with {CALLS} calls at once", header, rows)
