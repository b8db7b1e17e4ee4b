"""Agents that work in their current folder. Each line of a message is a shell command, or a keyword."""

import asyncio
import os
import signal
import subprocess
import sys
from functools import cache

from runcontrol_server.agent import replayable

# As an agent may do at import. The tests serve it from the repository's root.
sys.path.append("tests/workspaces")
_shell = None


def sh(command):
    return subprocess.run(["bash", "-ec", command], check=True, capture_output=True, text=True).stdout


def in_lasting_shell(command):
    global _shell
    _shell = _shell or subprocess.Popen("sh", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    print(f"{command}; echo", file=_shell.stdin, flush=True)
    return _shell.stdout.readline()


@cache
def notes():
    return open("notes", "a")


@replayable
async def agent(run):
    for line in run.input.text.splitlines():
        word, _, rest = line.partition(" ")
        if word == "hang" or (word == "hang-once" and not run.attempts):
            run.emit("hanging", None)
            await asyncio.Event().wait()
        elif word == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif word == "outside-a-call":
            sh(rest)
        elif word == "on-rewind":
            run.on_rewind(sh, command=rest)
        elif word == "import":
            __import__(rest)
        elif word == "note":
            print(rest, file=notes(), flush=True)
        elif word == "environ":
            yield os.environ.get(rest, "")
        elif word == "lasting":
            await run.call(in_lasting_shell, command=rest)
        elif word != "hang-once":
            yield await run.call(sh, command=line)
