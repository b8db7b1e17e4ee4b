"""Code that does not stop when it is asked to, for plain agents and for any framework's tools.

Each behaviour takes a folder. Whatever is acting for it keeps appending its process id to the file `acts`
there, so a test can wait for the first act, and can tell afterwards whether the actors are gone.
"""

import asyncio
import contextvars
import ctypes
import multiprocessing
import os
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import tenacity

from runcontrol import AbortSignal
from runcontrol_server.agent import current_run

LOCK = threading.Lock()
FORK = multiprocessing.get_context("fork")
kept = []


def act(folder):
    with open(folder / "acts", "a") as file:
        file.write(f"{os.getpid()}\n")


def loop_in_shell(folder):
    """A shell command."""
    return f"sh -c 'while true; do echo $$ >> {folder}/acts; sleep 0.02; done'"


# Blocking code


def spin(folder):
    while True:
        act(folder)
        time.sleep(0.02)


def sleep(folder):
    act(folder)
    time.sleep(600)


def read(folder):
    ours, _theirs = socket.socketpair()
    act(folder)
    ours.recv(1)


def swallow(folder):
    while True:
        with suppress(BaseException):
            spin(folder)


def native(folder):
    """Holds the GIL, and ignores signals."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
    act(folder)
    ctypes.PyDLL(None).sleep(600)


def regex(folder):
    act(folder)
    re.match(r"(a+)+$", "a" * 60 + "b")


def locked(folder):
    with LOCK:
        sleep(folder)


def until_cancelled():
    """One blocking call, which returns soon after the run's cancellation."""
    ours, theirs = socket.socketpair()
    current_run().signal.add_listener(theirs.close)
    return lambda: ours.recv(1)


def tidy(folder):
    block = until_cancelled()
    try:
        act(folder)
        block()
        (folder / "next step").touch()
    finally:
        (folder / "finally").touch()


def transfer(folder):
    block = until_cancelled()
    kept[:] = kept or [sqlite3.connect(folder / "bank.db", check_same_thread=False)]
    with kept[0] as bank:
        bank.execute("INSERT INTO entries VALUES ('debit')")
        act(folder)
        block()
        bank.execute("INSERT INTO entries VALUES ('credit')")


def slow_transfer(folder):
    kept[:] = kept or [sqlite3.connect(folder / "bank.db", check_same_thread=False)]
    with kept[0] as bank:
        bank.execute("INSERT INTO entries VALUES ('debit')")
        sleep(folder)


def deposit(folder):
    with closing(kept.pop() if kept else sqlite3.connect(folder / "bank.db")) as bank, bank:
        bank.execute("INSERT INTO entries VALUES ('deposit')")


def take_lock(folder):
    with LOCK:
        act(folder)


# Processes


def child(folder):
    subprocess.run(loop_in_shell(folder), shell=True)
    (folder / "next step").touch()


def system(folder):
    os.system(loop_in_shell(folder))
    (folder / "next step").touch()


def background(folder):
    subprocess.run(f"{loop_in_shell(folder)} &", shell=True)
    threading.Event().wait()


def subshell(folder):
    subprocess.run(f"({loop_in_shell(folder)} &); sleep 40", shell=True)


def setsid(folder):
    subprocess.run(f"env -i setsid -f {loop_in_shell(folder)}; sleep 40", shell=True)


def timeout(folder):
    subprocess.run(f"timeout 60 {loop_in_shell(folder)}", shell=True)


def deaf_child(folder):
    subprocess.run(f"trap '' TERM; {loop_in_shell(folder)}", shell=True)


def stopped_child(folder):
    subprocess.run(f"echo $$ >> {folder}/acts; kill -STOP $$", shell=True)


def multiplies(folder):
    subprocess.run(
        f"for _ in $(seq 300); do sleep 600 & echo $! >> {folder}/acts; sleep 0.005; done; wait", shell=True
    )


def trap(folder):
    script = (
        f"trap 'echo leaving; sleep 0.05; touch {folder}/finally; exit' TERM; {loop_in_shell(folder)} & wait"
    )
    subprocess.run(script, shell=True, capture_output=True, timeout=600)
    (folder / "next step").touch()


def git_commit(folder):
    subprocess.run(["git", "commit", "-qam", "change"], cwd=folder, timeout=600)


def fork(folder):
    if os.fork() == 0:
        os.setsid()
        if os.fork():
            os._exit(0)
        spin(folder)
    threading.Event().wait()


def pool_imap(folder):
    list(FORK.Pool(2).imap(spin, [folder] * 2))


def driven(folder):
    shell = subprocess.Popen("sh", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    kept.append(shell)
    shell.stdin.write(f"{loop_in_shell(folder)}\n")
    shell.stdout.readline()


# Coroutines


async def wait(folder):
    while True:
        act(folder)
        await asyncio.sleep(0.02)


async def own_timeout(folder):
    AbortSignal.timeout(600).add_listener(print)
    await wait(folder)


async def swallow_all(folder):
    while True:
        with suppress(BaseException):
            await wait(folder)


async def retries(folder):
    async for attempt in tenacity.AsyncRetrying(retry=tenacity.retry_if_exception_type(BaseException)):
        with attempt:
            act(folder)
            await asyncio.Event().wait()


async def slow_finally(folder):
    try:
        await wait(folder)
    finally:
        await wait(folder)


async def async_child(folder):
    await (await asyncio.create_subprocess_shell(loop_in_shell(folder))).wait()


async def async_driven(folder):
    kept.append(shell := await asyncio.create_subprocess_exec("sh", stdin=subprocess.PIPE))
    shell.stdin.write(f"{loop_in_shell(folder)}\n".encode())
    await asyncio.Event().wait()


async def call_later(folder):
    def again():
        act(folder)
        asyncio.get_running_loop().call_later(0.02, again)

    again()
    await asyncio.Event().wait()


async def unix_server(folder):
    kept.append(await asyncio.start_unix_server(lambda *_: act(folder), f"\0{folder}"))
    act(folder)
    await asyncio.Event().wait()


async def cancels_other_tasks(folder):
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


async def leaked_task(folder):
    kept.append(asyncio.create_task(wait(folder)))
    await asyncio.Event().wait()


async def bare_task(folder):
    kept.append(asyncio.Task(wait(folder), context=contextvars.Context()))
    await asyncio.Event().wait()


async def leaked_thread(folder):
    threading.Thread(target=swallow, args=[folder], daemon=True).start()
    await asyncio.Event().wait()


async def other_loop(folder):
    await asyncio.to_thread(asyncio.run, wait(folder))


async def process(folder):
    FORK.Process(target=spin, args=[folder]).start()
    await asyncio.Event().wait()


async def pool_job(folder):
    await asyncio.wrap_future(ProcessPoolExecutor(1, FORK).submit(spin, folder))


# Ways to fail


async def raise_soon(folder):
    while not (folder / "acts").exists():
        await asyncio.sleep(0.01)
    raise ValueError("one of two")


async def sibling_raises(folder):
    run = current_run()
    await asyncio.gather(run.call(spin, folder=folder), run.call(raise_soon, folder=folder))


async def sibling_raises_and_is_caught(folder):
    with suppress(ValueError):
        await sibling_raises(folder)


async def fails_with_a_child(folder):
    subprocess.run(f"{loop_in_shell(folder)} &", shell=True)
    await raise_soon(folder)


def exit_now(folder):
    os._exit(3)


def segfault(folder):
    ctypes.string_at(0)


def system_exit(folder):
    sys.exit(3)


async def perform(name, folder):
    """A name that begins with `thread_` runs the rest of it in a thread. Others block the loop."""
    behaviour, folder = globals()[name.removeprefix("thread_")], Path(folder)
    if name.startswith("thread_"):
        await asyncio.to_thread(behaviour, folder)
    elif asyncio.iscoroutine(result := behaviour(folder)):
        await result


async def agent(run):
    """The input is a behaviour's name and a folder, and then `bare` to perform it outside any tool call."""
    name, folder, *bare = run.input.text.split()
    run.emit("pid", os.getpid())
    yield "ready"
    if bare:
        await perform(name, folder)
    else:
        await run.call(perform, name=name, folder=folder)


def blocking_generator(run):
    while True:
        yield "x"
        time.sleep(0.01)


async def never_awaits(run):
    while True:
        yield "x"
