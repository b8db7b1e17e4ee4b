"""Everyday Python, as agents write it. The input is a behaviour's name and a folder."""

import asyncio
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path


class Text(str):
    """Like LangChain's `message.text`."""


class Score(float):
    """Like NumPy's float64."""


async def subclasses(run, folder):
    run.say("a")
    run.say(Text("b"))
    run.state[Text("key")] = [Text("c"), Score(0.5)]
    run.artifacts.save(Text("file"), b"")
    await run.call(lambda: Score(1.5))


async def says_bytes(run, folder):
    run.say(b"a")


async def records_text(run, folder):
    run.record("a")


async def process_pool(run, folder):
    def compute():
        with multiprocessing.Pool(2) as pool:
            return pool.map(abs, [-1, -2])

    run.set_output(await asyncio.to_thread(compute))


def square(number):
    return number * number


async def start_methods(run, folder):
    for method in multiprocessing.get_all_start_methods():
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            run.say(str(await asyncio.wrap_future(pool.submit(square, 3))))


async def speaks_from_a_fork(run, folder):
    child = multiprocessing.get_context("fork").Process(target=run.say, args=["lost"])
    child.start()
    await asyncio.to_thread(child.join)
    run.set_output(child.exitcode)


async def stop_iteration(run, folder):
    await run.call(lambda: next(iter([])))


async def partial_tool(run, folder):
    run.set_output(await run.call(partial(square, 3)))


async def cleans_up(run, folder):
    try:
        run.say("ready")
        await asyncio.Event().wait()
    finally:
        with run.shield():
            await asyncio.to_thread((folder / "released").touch)


async def gives_up_on_a_tool(run, folder):
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as limit, run.tool("slow"):
            limit.reschedule(0)
            await asyncio.Event().wait()
    run.interrupt("Try again?")


async def decorated_tool(run, folder):
    def wrapper():
        return asyncio.sleep(0, "done")

    run.say(await run.call(wrapper))


async def floods(run, folder):
    def flood():
        run.say("ready")
        while not (folder / "go").exists():
            time.sleep(0.01)
        for _ in range(1000):
            run.emit("page", "x" * 65_000)
        (folder / "done").touch()

    await asyncio.to_thread(flood)


async def in_threads(function):
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        await asyncio.gather(*(asyncio.to_thread(function, name) for name in "abcd"))
    finally:
        sys.setswitchinterval(usual)


async def saves_in_threads(run, folder):
    await in_threads(lambda name: [run.artifacts.save("report", bytes(200_000)) for _ in range(5)])
    run.set_output([saved.version for saved in await run.artifacts.versions("report")])


async def counts_in_threads(run, folder):
    def count(name):
        for number in range(100):
            run.state[f"{name}{number}"] = number
            run.state.snapshot()

    await in_threads(count)


async def trims_history(run, folder):
    results = [message.tool_result.value for message in run.history if message.tool_result]
    run.set_output(results)
    for result in results:
        result.clear()
    await run.call(lambda: ["found"])


async def keep_the_gil_after(report):
    def work():
        report()
        sum(range(10**15))

    await asyncio.to_thread(work)


async def speaks_then_keeps_the_gil(run, folder):
    await keep_the_gil_after(partial(run.say, "Working"))


async def calls_then_keeps_the_gil(run, folder):
    def call():
        with run.tool("look", {}) as use:
            use.result = "found"

    await keep_the_gil_after(call)


async def agent(run):
    if run.input.text:
        name, folder = run.input.text.split()
        await globals()[name](run, Path(folder))
