"""The process in which agents run through their frameworks' own runners."""

import asyncio
import importlib
import os

# The clients keep their connections, so every case uses the same event loop.
_runner = asyncio.Runner()


def prepare(env):
    os.environ.update(env)


def run(module_name, agent_name, turns, state, stream):
    async def outcomes():
        module = importlib.import_module(module_name)
        return [outcome async for outcome in module.drive(getattr(module, agent_name), turns, state, stream)]

    try:
        return _runner.run(outcomes())
    except Exception as error:
        # Many of the clients' errors cannot be unpickled, which would leave the test waiting for ever.
        raise RuntimeError(f"The unhosted agent raised {error!r}") from error
