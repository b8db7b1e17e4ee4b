"""A stand-in for the model providers' servers, which refuses what they refuse.

It speaks Gemini (with caches and the Interactions API), Anthropic Messages, OpenAI Chat and OpenAI
Responses, streamed and not. `env()` points every real client at it, so an agent needs no change:

    with StandIn() as stand_in, Server("my_agent.py:agent", env=stand_in.env()) as server:
        with stand_in.script([[Think("hm"), Call("add", {"a": 1})], ["It is ", "2."]]) as script:
            ...  # Run a turn.
        assert script.requests[-1].entries[-1] == Result(ANY, "2")

A script is a list of replies, or a function from a `Request` to a reply. A reply is a list of the pieces in
`model.py`, where a string stands for `Say`. While its `with` block lasts, a script answers every request, or
with `when="text"` those whose conversation has that text. The newest script that matches wins. The block
fails if a request was refused, unless it was given `refusals_expected=True`.

A request that no script takes gets a plausible reply (`improvise.py`). `python -m tests.providers --help`
runs the stand-in as a process of its own. `MODELS` names a model for each format that has the strictest
rules: as at the providers, older Claude models do not bind thinking, and Gemini 2 needs no signatures.
"""

from tests.providers.files import PDF, PNG
from tests.providers.improvise import improvise
from tests.providers.model import (
    Call,
    Cut,
    Fail,
    File,
    Hold,
    HttpError,
    Incomplete,
    Output,
    Pause,
    Refusal,
    Request,
    Result,
    Say,
    Think,
    Usage,
    User,
)
from tests.providers.server import API_KEY, Script, StandIn, env

MODELS = {
    "anthropic": "claude-sonnet-5-5",
    "chat": "gpt-4.1",
    "gemini": "gemini-3.8-flash",
    "interactions": "gemini-3.8-flash",
    "responses": "gpt-5.6-terra",
}

__all__ = [
    "API_KEY",
    "MODELS",
    "PDF",
    "PNG",
    "Call",
    "Cut",
    "Fail",
    "File",
    "Hold",
    "HttpError",
    "Incomplete",
    "Output",
    "Pause",
    "Refusal",
    "Request",
    "Result",
    "Say",
    "Script",
    "StandIn",
    "Think",
    "Usage",
    "User",
    "env",
    "improvise",
]
