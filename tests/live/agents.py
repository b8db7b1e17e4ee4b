"""A plain agent that goes live. A text frame is a JSON list of steps, and speech is echoed."""

import asyncio
import json
import os
import time
from pathlib import Path

from runcontrol_server.agent import AgentError, ProviderError, current_run, with_live

PCM = "audio/pcm;rate=16000"


def script(*steps):
    return json.dumps(steps)


def add(a, b):
    return a + b


def write_forever(path):
    """A blocking tool that swallows whatever is raised in it."""
    while True:
        try:
            with open(path, "a") as file:
                file.write(".")
            time.sleep(0.005)
        except BaseException:
            pass


async def write_in_task(path):
    while True:
        with open(path, "a") as file:
            file.write(".")
        await asyncio.sleep(0.005)


async def wait_for_file(path):
    while not Path(path).exists():
        await asyncio.sleep(0.005)
    return "there"


def take_back(path):
    Path(path).write_text("undone")


def book(path):
    current_run().on_rewind(take_back, path=path)


TOOLS = {tool.__name__: tool for tool in (add, write_forever, write_in_task, wait_for_file, book)}
background = set()


def keep(work):
    background.add(task := asyncio.create_task(work))
    return task


async def play(live, run, steps):
    for step in steps:
        match step:
            case ["say", text]:
                run.say(text)
            case ["hear", text]:
                run.hear(text)
            case ["play", frames, size, media_type]:
                for number in range(frames):
                    live.play(number.to_bytes(4) + bytes(size), media_type)
                    await asyncio.sleep(0)
            case ["call", name, args]:
                await run.call(TOOLS[name], **args)
            case ["begin", name, args]:
                keep(run.call(TOOLS[name], **args))
                await asyncio.sleep(0)
            case ["background", path]:
                keep(write_in_task(path))
            case ["set", key, value]:
                run.state[key] = value
            case ["write", name, text]:
                Path(name).write_text(text)
            case ["spend", tokens]:
                run.add_usage(tokens, 0, model="house", cost_usd=0)
            case ["look"]:
                seen = {
                    "pid": os.getpid(),
                    "history": [message.text for message in run.history],
                    "connected_with": [message.text for message in live.context.history],
                    "state": run.state.snapshot(),
                    "settings": run.input.settings,
                    "untrusted": [live.context.input.untrusted, run.input.untrusted],
                    "reconnected": live.reconnected,
                }
                run.emit("look", seen)
            case ["ask"]:
                run.request_approval(run.tool("add", {"a": 1, "b": 2}))
            case ["hang"]:
                run.emit("hanging", os.getpid())
                await asyncio.Event().wait()
            case ["fail"]:
                raise AgentError("It went wrong")
            case _:
                raise ValueError(step)


async def answer(live, text):
    """A script that begins with "unprompted" is not taken for the user's message."""
    steps = json.loads(text)
    unprompted = steps[0] == ["unprompted"]
    async with live.exchange("" if unprompted else text) as run:
        await play(live, run, steps[unprompted:])


async def talk(live):
    match live.context.input.settings.get("at_once"):
        case "fail":
            raise AgentError("The key is wrong")
        case "drop":
            raise ProviderError(code="NO_CONNECTION")
        case "exit":
            os._exit(1)
        case "write":
            live.context.state["early"] = True
        case "deaf":
            await asyncio.Event().wait()
    answering, heard = None, 0
    async for frame in live:
        match frame.kind:
            case "text" if frame.text == "bye":
                return
            case "text" if live.context.input.settings.get("serial"):
                await answer(live, frame.text)
            case "text":
                answering = keep(answer(live, frame.text))
            case "data":
                async with live.exchange(data=frame.value) as run:
                    run.set_output(run.input.data)
            case "audio" | "image":
                heard += len(frame.data)
                live.play(frame.data, frame.media_type)
            case "speech_started" if live.run:
                live.barge_in()
                answering.cancel()
            case "speech_ended":
                async with live.exchange() as run:
                    run.say("Noted.")
                    run.hear(f"{heard} ")
                    run.hear("bytes")
                heard = 0
    if answering:
        await answering


@with_live(talk)
async def agent(run):
    for answer in run.answers:
        run.tool_result(answer.call.id, 3)
    return f"Read {[message.text for message in run.history if message.text]}"


async def take_in_turn(live):
    """Reads ahead, as a voice agent must, and answers one thing at a time. It logs what it takes."""
    settings, waiting = live.context.input.settings, asyncio.Queue()

    async def listen():
        sound = b""
        await asyncio.sleep(settings.get("connecting_seconds", 0))
        async for frame in live:
            if frame.kind == "audio":
                sound += frame.data
            elif frame.kind == "speech_ended":
                waiting.put_nowait(("", sound.decode()))
                sound = b""
            elif frame.kind == "text":
                waiting.put_nowait((f"Customer: {frame.text.strip()}", ""))
            elif frame.value == "mute":
                live.acknowledge(frame)
            elif frame.value == "crash":
                os._exit(1)
            with open(settings["log"], "a") as log:
                print(frame.text[:20] or frame.kind, file=log)
        waiting.put_nowait(None)

    keep(listen())
    while item := await waiting.get():
        async with live.exchange(item[0]) as run:
            run.hear(item[1])
            run.say("".join(item)[:40])
            if "Hold on" in "".join(item):
                await asyncio.Event().wait()


@with_live(take_in_turn)
async def clerk(run):
    return "Please call."


async def mute(run):
    return "Text only."
