"""An agent that stores or says as many MiB as its input asks for, and reports what it finds of them."""

import asyncio
import json
import os
import signal
from unittest import mock
from uuid import UUID

from runcontrol_server.agent import files

MIB = 2**20


def die_between_parts(kind, send=files._send_part):
    def send_or_die(host, part, report):
        send(host, part, report)
        if part == files._PARTS_IN_FLIGHT:
            os.kill(os.getpid(), signal.SIGKILL)

    mock.patch.object(files, "_send_part", send_or_die).start()
    mock.patch.object(files, "uuid4", lambda: UUID(int=2**100 if kind == "record" else 0)).start()


async def agent(run):
    match run.input.text.split():
        case ["blob", size]:
            run.artifacts.save("large", bytes(int(size) * MIB))
        case ["record", size]:
            run.record(bytes(int(size) * MIB))
        case ["half", kind]:
            die_between_parts(kind)
            run.record(bytes(8 * MIB)) if kind == "record" else run.artifacts.save("large", bytes(8 * MIB))
        case ["artifacts", count, size]:
            for number in range(int(count)):
                run.artifacts.save(str(number), os.urandom(int(size) * MIB))
        case ["turn"]:
            run.state["turns"] = run.state.get("turns", 0) + 1
            run.record(b"x" * 200)
            await run.call(os.getpid)
            run.say("done")
        case ["count"]:
            run.say(str(sum(past.size for past in run.past)))
        case ["threads"]:
            await asyncio.gather(*(asyncio.to_thread(run.record, b"%d" % n * 5 * MIB) for n in range(3)))
        case ["say", size, *hang]:
            for _ in range(int(size)):
                run.end_message("x" * MIB)
            await _hang(run) if hang else None
        case ["interleave"]:
            run.say("never ends", key="first")
            for number in range(7):
                run.end_message(str(number))
            await _hang(run)
        case ["digits"]:
            records = [record for past in run.past for record in past.records]
            run.say(json.dumps([[bytes(set(record)).decode(), len(record)] for record in records]))
        case ["sizes"]:
            blob = await run.artifacts.load("large")
            sizes = {
                "records": [len(record) for past in run.past for record in past.records],
                "said": sum(len(message.text) for message in run.history if message.role == "assistant"),
                "blob": blob and len(blob),
            }
            run.say(json.dumps(sizes))


async def _hang(run):
    run.emit("hanging")
    await asyncio.Event().wait()
