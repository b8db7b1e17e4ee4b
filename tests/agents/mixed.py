"""A session has one agent, so this one plays the part of whichever other its input is for."""

from tests.agents import leaving, scripted, unruly


async def agent(run):
    if run.input.text.startswith("leave "):
        return await leaving.agent(run)
    if run.input.text.startswith("["):
        return await scripted.agent(run)
    return unruly.agent(run)
