"""Agents with no framework. Serve one with `runcontrol serve examples/plain.py:echo`."""

import asyncio

from runcontrol_server.agent import replayable


async def echo(run):
    """Repeats your words slowly, so that there is time to stop it."""
    run.state["turns"] = run.state.get("turns", 0) + 1
    for word in run.input.text.split():
        yield f"{word} "
        await asyncio.sleep(0.2)


async def roll_out(target):
    await asyncio.sleep(0.5)
    return {"live": target}


@replayable
async def deploy(run):
    """Pretends to deploy to each target that you name, so that there are steps to pause between."""
    targets = run.input.text.split()
    for target in targets:
        await run.call(roll_out, target=target)
    return f"Deployed to {', '.join(targets)}."


async def mailer(run):
    """Pretends to send your message as an email, once you approve."""
    if not run.answers:
        parameters = {"type": "object", "properties": {"body": {"type": "string"}}, "required": ["body"]}
        run.request_approval(run.tool("send_email", {"body": run.input.text}), parameters=parameters)
        return None
    (answer,) = run.answers
    if not answer.approved:
        return "I did not send it."
    async with run.tool(answer.call.name, answer.call.args, id=answer.call.id) as use:
        use.result = {"sent": answer.call.args["body"]}
    return "Sent."
