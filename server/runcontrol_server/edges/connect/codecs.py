"""Reads and writes messages as protobuf or as JSON."""

import re
import string

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.edges.connect.errors import connect_error

# The closing quote is optional so that one which is missing cannot make the search quadratic.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_BASE64 = f"{string.ascii_letters}{string.digits}+/-_\r\n".encode()


class BinaryCodec:
    def name(self) -> str:
        return "proto"

    def encode(self, message: Message) -> bytes:
        return message.SerializeToString()

    def decode(self, data: bytes | bytearray, message_class: type[Message]) -> Message:
        try:
            return message_class.FromString(bytes(data))
        except DecodeError:
            raise connect_error(invalid("request", f"is not a valid {message_class.__name__}")) from None


def _check_files(request: Message, text: str) -> None:
    """protobuf skips what is not base64, so a data URL or plain text would become other bytes."""
    start = getattr(request, "start", request)
    if not (hasattr(start, "input") and start.input.files):
        return
    given = jsontext.parse(text)
    for place, file in enumerate(given.get("start", given)["input"]["files"]):
        if file and (file.get("data") or "").rstrip("=\r\n").encode().translate(None, _BASE64):
            raise ValueError(f"input.files[{place}].data is not base64")


class JsonCodec:
    """It refuses unknown fields: a misspelt `runId` must not turn into "whatever is running"."""

    def name(self) -> str:
        return "json"

    def encode(self, message: Message) -> bytes:
        return json_format.MessageToJson(message, indent=None, ensure_ascii=False).encode()

    def decode(self, data: bytes | bytearray, message_class: type[Message]) -> Message:
        # Parsing takes microseconds for each value, on the loop that must answer Cancel.
        if len(_STRING.sub(b'"', data, limits.JSON_STRUCTURE)) > limits.JSON_STRUCTURE:
            most = limits.JSON_STRUCTURE // limits.KIB
            raise connect_error(invalid("request", f"has over {most} KiB of JSON outside its strings"))
        try:
            text = data.decode("utf-8-sig")
            if not text.lstrip().startswith("{"):
                raise ValueError("it must be a JSON object")
            request = json_format.Parse(text, message_class())
            _check_files(request, text)
            return request
        except (json_format.ParseError, ValueError) as error:
            raise connect_error(
                invalid("request", f"is not a valid {message_class.__name__}: {error}")
            ) from None
