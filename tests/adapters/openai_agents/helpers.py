"""What the tests of the OpenAI Agents SDK share."""

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api

PROVIDERS = ["responses", "chat", "anthropic", "gemini"]
TOKENS, MESSAGES = api.STREAMING_TOKENS, api.STREAMING_MESSAGES

on_each_provider = pytest.mark.parametrize("provider", PROVIDERS)
in_each_mode = pytest.mark.parametrize("streaming", [TOKENS, MESSAGES], ids=["tokens", "messages"])


def authors(stream):
    return [delta.author for delta in stream.of("text_delta") if delta.author]


def failure(talk, text, **fields):
    return talk.run(text, pb.RUN_STATUS_FAILED, **fields).run.failure


def spoken(talk):
    return [
        message.text for message in talk.messages() if message.role in (pb.ROLE_ASSISTANT, pb.ROLE_REASONING)
    ]
