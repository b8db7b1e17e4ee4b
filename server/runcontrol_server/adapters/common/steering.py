"""Steering messages for an agent that screens its input, and so takes none that it has not screened."""

from dataclasses import replace

from runcontrol_server.agent import Input, Run


async def with_steering(run: Run) -> Input:
    """The run's input, as one message with those that came just before it in a burst."""
    return joined(await burst(run))


async def burst(run: Run) -> list[Input]:
    """The inputs that gave way to the run's own, and then that."""
    inputs, index = [run.input], len(run.past) - len(run.attempts)
    while index and run.past[index - 1].gave_way:
        index -= 1
        inputs[:0] = filter(None, [await run.input_of(run.past[index])])
    return inputs


def joined(inputs: list[Input]) -> Input:
    if len(inputs) == 1:
        return inputs[0]
    text = "\n\n".join(text for input in inputs for text in input.texts)
    return replace(inputs[-1], text=text, data=None, files=[file for input in inputs for file in input.files])
