"""Reads and writes messages as protobuf or as JSON."""

import re
import string
from collections.abc import Callable
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.control.budget import Share, no_room
from runcontrol_server.edges.common.rpcs import parse

# The closing quote is optional so that one which is missing cannot make the search quadratic.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_BASE64 = f"{string.ascii_letters}{string.digits}+/-_\r\n".encode()


class Body:
    """A request that is yet to be parsed. The library keeps it until the call ends, so it can be emptied."""

    def __init__(self, data: bytes | bytearray, parser: Callable[[Any, type[Message]], Message]) -> None:
        self._data = [data]
        self._parser = parser

    def take(self, kind: type[Message], share: Share | None) -> Message:
        # A compressed body shows its size only now, and is too large to wait in memory.
        if share and not share.try_hold(len(self._data[0])):
            self._data.clear()
            raise no_room("requests")
        return self._parser(self._data.pop(), kind)


class BinaryCodec:
    def name(self) -> str:
        return "proto"

    def encode(self, message: Message) -> bytes:
        return message.SerializeToString()

    def decode(self, data: bytes | bytearray, message_class: type[Message]) -> Body:
        return Body(data, lambda data, kind: parse(kind, bytes(data)))


def _check_files(request: Message, text: str) -> None:
    """protobuf skips what is not base64, so a data URL or plain text would become other bytes."""
    start = getattr(request, "start", request)
    if not (hasattr(start, "input") and start.input.files):
        return
    given = jsontext.parse(text)
    for place, file in enumerate(given.get("start", given)["input"]["files"]):
        if file and (file.get("data") or "").rstrip("=\r\n").encode().translate(None, _BASE64):
            raise ValueError(f"input.files[{place}].data is not base64")


def _parse_json(data: bytes | bytearray, kind: type[Message]) -> Message:
    # Parsing takes microseconds for each value, on the loop that must answer Cancel.
    if len(_STRING.sub(b'"', data, limits.JSON_STRUCTURE)) > limits.JSON_STRUCTURE:
        raise invalid(
            "request", f"has over {limits.JSON_STRUCTURE // limits.KIB} KiB of JSON outside its strings"
        )
    try:
        text = data.decode("utf-8-sig")
        del data
        if not text.lstrip().startswith("{"):
            raise ValueError("it must be a JSON object")
        request = json_format.Parse(text, kind())
        _check_files(request, text)
        return request
    except (json_format.ParseError, ValueError) as error:
        raise invalid("request", f"is not a valid {kind.__name__}: {error}") from None


class JsonCodec:
    """It refuses unknown fields: a misspelt `runId` must not turn into "whatever is running"."""

    def name(self) -> str:
        return "json"

    def encode(self, message: Message) -> bytes:
        return json_format.MessageToJson(message, indent=None, ensure_ascii=False).encode()

    def decode(self, data: bytes | bytearray, message_class: type[Message]) -> Body:
        return Body(data, _parse_json)
