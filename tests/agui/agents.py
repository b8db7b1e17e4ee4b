"""The scripted agent, as one that takes front-end tools and as one that does not."""

from runcontrol_server.agent import Agent
from tests.agents.scripted import Steps
from tests.agents.scripted import agent as scripted


async def _run(run):
    if run.input.text == "read my files" or not (run.input.text or run.answers):
        run.say(repr([(file.name, file.media_type, file.data[:8]) for file in run.input.files]))
    elif any(answer.reason == "runcontrol:client_tool" for answer in run.answers):
        run.answers = [answer for answer in run.answers if answer.reason != "runcontrol:client_tool"]
        await Steps(run).resume()
        run.say(f"got {run.history[-1].tool_result.value}")
    elif run.input.text == "same call twice":
        for result in "first", "second":
            async with run.tool("again", id="call_1") as use:
                use.result = result
    else:
        await scripted(run)


agent = Agent(_run, "plain", client_tools=True, takes_history=True)
toolless = Agent(scripted, "plain")
