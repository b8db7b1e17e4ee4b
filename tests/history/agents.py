from runcontrol_server.agent import Agent


async def counter(run):
    return str(len(run.history))


forgetful = Agent(counter, "own")
