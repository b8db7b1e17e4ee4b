"""A request and a reply, in terms that belong to no provider."""

import asyncio
import threading
from dataclasses import dataclass, field, replace
from typing import Any

# The entries of a conversation. `Say`, `Think` and `Call` are also pieces of a reply.


@dataclass
class User:
    text: str


@dataclass
class File:
    """A file that was given by its address has no `data`."""

    media_type: str
    data: bytes | None


@dataclass
class Say:
    """In a reply, one chunk of text."""

    text: str


@dataclass
class Think:
    """In a reply, one chunk of reasoning. OpenAI Chat sends it as the compatible servers do."""

    text: str
    signature: str = field(default="", compare=False)


@dataclass
class Call:
    """In a reply, an empty `id` is made up, and a string for `args` is sent as it is, valid JSON or not."""

    name: str
    args: dict | str = field(default_factory=dict)
    id: str = ""
    signature: str = field(default="", compare=False)


@dataclass
class Result:
    """`value` is text, except in Gemini's formats, which send JSON."""

    id: str
    value: Any


# The other pieces of a reply


@dataclass
class Output:
    """Structured output, given as the request asks for it: as JSON text, or as a call of an output tool."""

    value: Any


@dataclass
class Usage:
    """`input` includes the cache's reads and writes, and `output` includes the reasoning."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0


@dataclass
class Pause:
    seconds: float


@dataclass
class HttpError:
    """An error in place of the reply. Most clients retry a 429 or a 5xx, and each try takes a reply."""

    status: int
    message: str = "The stand-in was told to fail."
    headers: dict = field(default_factory=dict)


@dataclass
class Fail(HttpError):
    """An error inside a stream that began well, such as `response.failed`."""

    status: int = 500


@dataclass
class Incomplete:
    """The reply ends for want of output tokens, as in `response.incomplete`."""


@dataclass
class Cut:
    """The connection is closed in the middle of the reply."""


class Hold:
    """The reply stops here until `release()`, or until the client leaves. Tests wait on the two events."""

    def __init__(self):
        self.reached, self.left = threading.Event(), threading.Event()
        self.waiters = set()
        self._released = False

    def release(self):
        self._released = True
        for waiter in list(self.waiters):
            waiter.get_loop().call_soon_threadsafe(waiter.cancel)

    async def stay(self, until_disconnected):
        """Tells whether the client is still there."""
        waiter = asyncio.ensure_future(until_disconnected())
        self.waiters.add(waiter)
        self.reached.set()
        if self._released:
            waiter.cancel()
        await asyncio.wait([waiter])
        self.waiters.remove(waiter)
        if not waiter.cancelled():
            self.left.set()
        return waiter.cancelled()


class Refusal(Exception):
    """What the provider would answer to a request that breaks a rule. `rule` is the same for them all."""

    def __init__(self, rule, message, status=400):
        super().__init__(rule, message, status)
        self.rule, self.message, self.status = rule, message, status


@dataclass
class Request:
    """`entries` includes the history that the provider keeps, as under `previous_response_id` or a cache."""

    format: str
    path: str
    headers: dict = field(repr=False)
    raw: bytes = field(repr=False)
    body: dict = field(default_factory=dict, repr=False)
    model: str = ""
    stream: bool = False
    system: str = ""
    entries: list = field(default_factory=list)
    # The schema of each tool's arguments, by the tool's name.
    tools: dict = field(default_factory=dict, repr=False)
    # The tools of which the reply must call one. It is empty when the model may just speak.
    must_call: list = field(default_factory=list)
    # The schema that the reply's text must fit. It is empty, rather than None, when any JSON will do.
    schema: dict | None = None
    refusal: Refusal | None = None

    @property
    def text(self):
        """The user's latest text."""
        return next((entry.text for entry in reversed(self.entries) if isinstance(entry, User)), "")

    @property
    def turn(self):
        """The entries after the user's latest text."""
        texts = [index for index, entry in enumerate(self.entries) if isinstance(entry, User)]
        return self.entries[texts[-1] + 1 :] if texts else self.entries

    def add(self, entry):
        """Clients split a model's text into parts as they like, so neighbouring parts become one entry."""
        last = self.entries[-1] if self.entries else None
        if (
            isinstance(entry, Say | Think)
            and type(last) is type(entry)
            and not getattr(last, "signature", "")
        ):
            self.entries[-1] = replace(entry, text=last.text + entry.text)
        elif entry != Say(""):
            self.entries.append(entry)
