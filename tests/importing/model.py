"""What the stand-in provider answers to the agent `shop`."""

import json

from tests.providers import Call, Result, Think, Usage, User


def reply(request):
    """The message `call NAME {ARGUMENTS}` gets that call. Any other gets an answer that repeats it."""
    last = request.entries[-1]
    if isinstance(last, Result):
        return ["That is done.", Usage(20, 4)]
    if not request.tools:
        return ["In short, they talked.", Usage(30, 5)]
    if isinstance(last, User) and last.text.startswith("call "):
        _, name, arguments = last.text.split(" ", 2)
        return [Call(name, json.loads(arguments)), Usage(10, 2)]
    return [Think("Let me see."), f"You said {request.text[-40:]}", Usage(10, 3)]
