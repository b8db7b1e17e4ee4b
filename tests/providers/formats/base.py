"""What the wire formats share."""

import json
import secrets
from dataclasses import dataclass

import msgspec

from tests.providers.model import Call, File, Refusal, Result, Usage, User


def new_id(prefix):
    return f"{prefix}_{secrets.token_hex(12)}"


def sse(data, name=""):
    head = f"event: {name}\n".encode() if name else b""
    return b"%sdata: %s\n\n" % (head, msgspec.json.encode(data))


def parse_args(text):
    """A call's arguments. They stay text if they are not JSON."""
    try:
        return json.loads(text or "{}")
    except ValueError:
        return text


def as_parts(content, kind="text"):
    """Most formats let a string stand for a list of one text part."""
    return [{"type": kind, "text": content}] if isinstance(content, str) else content or []


def text_of(content):
    return "".join(part.get("text") or "" for part in as_parts(content))


@dataclass
class Block:
    """A stretch of a reply: its `kind` is "say", "think" or "call". A call's `text` is its arguments."""

    kind: str
    index: int
    text: str = ""
    name: str = ""
    call_id: str = ""


class Exchange:
    """One request and its reply. A subclass reads the one and writes the other in its format.

    `read()` fills in the request or raises `Refusal`. The server then calls `begin()`, then `open(block)`,
    `delta(block, text)` and `close(block)` for each block, and last `end()` or `fail(error)`. Each gives the
    bytes to stream. Without streaming they are dropped, and `whole()` or `failed(error)` is the answer.
    """

    name: str
    # Matches the paths of model calls, and those of the things that `manage` keeps.
    path: str
    managed_path = None
    call_prefix = "call"
    # The provider's words. Each may take the ids of the calls.
    call_without_result: str
    result_without_call: str
    invalid_json: str
    wrong_key: tuple[str, int]

    def __init__(self, request, kept):
        self.request = request
        # What the provider keeps between requests, by id.
        self.kept = kept
        self.blocks = []
        self.usage = Usage(0, 0)
        self.incomplete = False

    def key(self):
        return self.request.headers.get("authorization", "").removeprefix("Bearer ")

    def check_pairs(self):
        """Each call has one result, before the user or the model goes on."""
        waiting, answering = [], False
        for entry in self.request.entries:
            if isinstance(entry, Result):
                if entry.id not in waiting:
                    raise Refusal("result_without_call", self.result_without_call.format(entry.id))
                waiting.remove(entry.id)
                answering = bool(waiting)
            elif isinstance(entry, File):
                continue
            elif waiting and (answering or isinstance(entry, User)):
                break
            elif isinstance(entry, Call):
                waiting.append(entry.id)
        if waiting:
            raise Refusal("call_without_result", self.call_without_result.format(", ".join(waiting)))

    @property
    def calls(self):
        return [block for block in self.blocks if block.kind == "call"]

    def begin(self):
        return b""

    def open(self, block):
        return b""

    def close(self, block):
        return b""

    def failed(self, error):
        return error.status, self.error_body(error)
