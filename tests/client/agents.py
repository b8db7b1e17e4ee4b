"""The agents that the client's tests run."""

import asyncio
import os
from pathlib import Path

from runcontrol_server.agent import ProviderError, read_only, replayable


async def echo(run):
    """Says its input back."""
    for word in run.input.text.splitlines(keepends=True):
        yield word


async def count(run):
    """Counts to the first number in its input."""
    limit = next(int(word) for word in run.input.text.split() if word.isdecimal())
    for number in range(1, limit + 1):
        yield f"{number} "
        await asyncio.sleep(0.01)


async def gated(run):
    """Speaks, waits for the file that its input names, and speaks again. It leaves `<file>.stopped`."""
    gate = Path(run.input.text)
    try:
        yield "before "
        while not gate.exists():
            await asyncio.sleep(0.005)
        yield "after"
    finally:
        # Slow enough that a client which did not wait for the stop would be caught.
        await asyncio.sleep(0.05)
        Path(f"{gate}.stopped").touch()


@replayable
async def builder(run):
    """Builds until the file that its input names exists, and then deploys. Any other input it notes.

    With `<file>.slow`, it waits in the middle of its last message until that is gone.
    """
    gate = Path(run.input.text)
    if not gate.is_absolute():
        run.say(f"Noted: {run.input.text}")
        return

    async def build():
        with Path(f"{gate}.builds").open("a") as builds:
            builds.write(f"{os.getpid()}\n")
        while not gate.exists():
            await asyncio.sleep(0.005)

    async def deploy():
        return "live"

    run.end_message("Building.")
    await run.call(read_only(build) if run.input.settings.get("read_only") else build)
    await run.call(deploy)
    if status := run.input.settings.get("refuse"):
        raise ProviderError(status)
    run.say("It is ")
    while Path(f"{gate}.slow").exists():
        await asyncio.sleep(0.005)
    run.say("live.")


async def broken(run):
    yield "partial"
    raise RuntimeError("the agent broke")


async def rich(run):
    """Uses every kind of output."""

    async def add(a, b):
        return a + b

    run.say("thinking", reasoning=True)
    run.say("Let me add.")
    total = await run.call(add, a=1, b=2)
    run.say(f"It is {total}.")
    for file in run.input.files:
        run.artifacts.save(file.name, file.data, file.media_type)
    run.add_usage(10, 5, cost_usd=0.25)
    return {"data": run.input.data, "state": dict(run.state)}


async def guarded(run):
    run.say("draft")
    run.end_message("final")


async def hesitant(run):
    """Withdraws a draft, and tells how it was asked to run."""
    run.say("draft")
    run.withdraw_message()
    run.say("answer")
    return {"tokens": run.streams_tokens, "settings": run.input.settings}


async def refused(run):
    """Fails as if its provider had answered with the status in its input."""
    raise ProviderError(int(run.input.text))


async def wordy(run):
    """Says more than one response can hold."""
    for letter in "abc":
        run.end_message(letter * 2_000_000)


async def payer(run):
    """Pays once somebody approves."""
    if not run.answers:
        run.request_approval(run.tool("pay", {"amount": 5}))
    elif (answer := run.answers[0]).approved:
        async with run.tool("pay", answer.call.args, id=answer.call.id) as use:
            use.result = "ok"
        run.say(f"paid {answer.call.args['amount']}")
    else:
        run.say(f"not paid: {answer.denial_reason}" if answer.denial_reason else "not paid")


async def asker(run):
    """Asks for a call of the caller's tool, a secret or a number."""
    if run.answers:
        run.say(f"got {len(str(run.answers[0].payload))} characters")
    elif run.input.tools:
        run.request_client_tool(run.tool(run.input.tools[0].name, run.input.tools[0].parameters))
    elif run.input.text == "secret":
        run.interrupt("Password?", schema={"type": "string"}, secret=True)
    else:
        run.interrupt("How many?", schema={"type": "integer", "minimum": 10})


async def unruly(run):
    """Puts its input in every place that the commands print."""
    text = run.input.text
    run.say(text)
    run.emit(text, text)
    async with run.tool(text, {text: text}) as use:
        use.result = text
    run.state[text] = text
    run.set_output(text)
    run.interrupt(text)
