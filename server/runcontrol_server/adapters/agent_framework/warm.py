"""Does at start-up what each worker's first run would otherwise do."""

import importlib
from operator import attrgetter

from agent_framework import SupportsAgentRun

# A provider's library imports the code for a part of its API when that attribute is first read.
_LAZY_PARTS = {
    "RawAnthropicClient": "anthropic_client.beta.messages",
    "RawOpenAIChatClient": "client.responses",
    "RawOpenAIChatCompletionClient": "client.chat.completions",
}


def prepare(agent: SupportsAgentRun) -> None:
    client = getattr(agent, "client", None)
    for kind in type(client).__mro__:
        if path := _LAZY_PARTS.get(kind.__name__):
            attrgetter(path)(client)
            importlib.import_module("anyio._backends._asyncio")
