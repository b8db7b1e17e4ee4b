"""A burst of steering messages, for what takes only one message."""

from dataclasses import replace

from runcontrol_server.adapters.agent_framework.progress import task_of
from runcontrol_server.agent import Input, Run


async def joined_input(run: Run) -> Input:
    """The run's input, after those of the turns that gave way to it."""
    input = run.input
    for past in map(run.past.__getitem__, reversed(range(task_of(run)))):
        missed = await run.input_of(past) if past.gave_way else None
        if not missed:
            break
        text = "\n\n".join(filter(None, [*missed.texts, input.text]))
        input = replace(input, text=text, files=missed.files + input.files)
    return input
