"""Anthropic Messages."""

import hashlib
import re
from dataclasses import astuple
from itertools import groupby

import msgspec

from tests.providers.files import IMAGES, read_file
from tests.providers.formats.base import Exchange, as_parts, new_id, parse_args, sse, text_of
from tests.providers.model import Call, File, Refusal, Result, Say, Think, User

# These models bind a thinking block to the system prompt, the tools and the messages before it.
_BINDING = re.compile(r"claude-(fable-5-[12]|mythos-5-2|(opus|sonnet|haiku)-5-[56])")
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}
# A signature is two digests. Clients decode it as base64, so its length must be a multiple of four.
_DIGEST_LENGTH = 24
_DELTAS = {
    "say": ("text_delta", "text"),
    "think": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _digest(value):
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:_DIGEST_LENGTH]


class Anthropic(Exchange):
    name = "anthropic"
    path = r"/messages$"
    call_prefix = "toolu"
    call_without_result = (
        "`tool_use` ids were found without `tool_result` blocks immediately after: {}. Each `tool_use` block "
        "must have a corresponding `tool_result` block in the next message."
    )
    result_without_call = (
        "unexpected `tool_use_id` found in `tool_result` blocks: {}. Each `tool_result` block must have a "
        "corresponding `tool_use` block in the previous message."
    )
    invalid_json = "The request body is not valid JSON: str is not valid UTF-8: surrogates not allowed"
    wrong_key = "invalid x-api-key", 401

    def key(self):
        return self.request.headers.get("x-api-key") or super().key()

    def error_body(self, error):
        kind = _ERROR_TYPES.get(error.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def read(self):
        request, body = self.request, self.request.body
        self._read_options()
        if "max_tokens" not in body:
            raise Refusal("malformed", "max_tokens: Field required")
        messages = list(enumerate(body["messages"]))
        if not messages:
            raise Refusal("empty_message", "messages: at least one message is required")
        self._dropped = []
        # Neighbouring messages of one role count as one. A reply is bound to all that precedes its message.
        for role, group in groupby(messages, lambda numbered: numbered[1]["role"]):
            self._bound_entries = len(request.entries)
            for number, message in group:
                if not message["content"] and (role == "user" or number < len(messages) - 1):
                    reason = "all messages must have non-empty content except for the optional final one"
                    raise Refusal("empty_message", f"messages.{number}: {reason}")
                for index, block in enumerate(as_parts(message["content"])):
                    self._read_block(role, block, f"messages.{number}.content.{index}")
        if role != "assistant":
            self._bound_entries = len(request.entries)
        ids = [entry.id for entry in request.entries if isinstance(entry, Call)]
        if len(set(ids)) < len(ids):
            raise Refusal("repeated_id", "messages: `tool_use` ids must be unique")
        self.check_pairs()

    def _read_options(self):
        request, body = self.request, self.request.body
        request.model, request.stream = body["model"], bool(body.get("stream"))
        request.system = text_of(body.get("system"))
        tools = body.get("tools") or []
        request.tools = {tool["name"]: tool["input_schema"] for tool in tools if "input_schema" in tool}
        choice = body.get("tool_choice") or {}
        if choice.get("type") in ("any", "tool"):
            request.must_call = [choice["name"]] if "name" in choice else list(request.tools)
        if output := (body.get("output_config") or {}).get("format") or body.get("output_format"):
            request.schema = output["schema"]

    def _read_block(self, role, block, place):
        request = self.request
        match block["type"]:
            case "text" if not block["text"].strip():
                need = "contain non-whitespace text" if block["text"] else "be non-empty"
                raise Refusal("blank_text", f"messages: text content blocks must {need}")
            case "text" if role == "system":
                pass
            case "text":
                request.add((User if role == "user" else Say)(block["text"]))
            case "thinking":
                self._read_thinking(block, place)
            case "tool_use":
                if not re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]):
                    reason = "String should match pattern '^[a-zA-Z0-9_-]+$'"
                    raise Refusal("malformed", f"{place}.tool_use.id: {reason}")
                if not isinstance(block["input"], dict):
                    raise Refusal("malformed", f"{place}.tool_use.input: Input should be a valid dictionary")
                request.add(Call(block["name"], block["input"], block["id"]))
            case "tool_result":
                request.add(Result(block["tool_use_id"], text_of(block.get("content"))))
            case "image" | "document":
                request.add(_read_source(block["type"], block["source"], place))

    def _read_thinking(self, block, place):
        if "signature" not in block:
            raise Refusal("missing_signature", f"{place}.thinking.signature: Field required")
        invalid = f"{place}: Invalid `signature` in `thinking` block"
        signature = block["signature"] or ""
        of_text, of_prefix = signature[:_DIGEST_LENGTH], signature[_DIGEST_LENGTH:]
        if of_text != _digest(block["thinking"]):
            raise Refusal("wrong_signature" if of_text else "missing_signature", invalid)
        if _BINDING.search(self.request.model) and of_prefix != self._prefix_digest():
            binding = (self.request.body.get("thinking") or {}).get("block_binding") or {}
            if binding.get("prefix_mismatch_behavior") != "drop_block":
                raise Refusal("wrong_binding", f"{invalid}. The block is bound to a different conversation.")
            self._dropped.append(
                {"type": "thinking_dropped", "path": place, "reason": "prefix_binding_mismatch"}
            )
        else:
            self.request.add(Think(block["thinking"], block["signature"]))

    def _prefix_digest(self):
        request = self.request
        tools = [{**tool, "cache_control": None} for tool in request.body.get("tools") or []]
        entries = [entry for entry in request.entries[: self._bound_entries] if not isinstance(entry, Think)]
        return _digest([request.system, tools, [astuple(entry) for entry in entries]])

    def _signature(self, block):
        return _digest(block.text) + self._prefix_digest()

    def begin(self):
        self._id = new_id("msg")
        message = {**self.whole(), "stop_reason": None}
        message["usage"]["output_tokens"] = min(1, self.usage.output)
        return _event("message_start", message=message)

    def open(self, block):
        return _event("content_block_start", index=block.index, content_block=_content(block, ""))

    def delta(self, block, text):
        kind, field = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def close(self, block):
        data = b""
        if block.kind == "think":
            delta = {"type": "signature_delta", "signature": self._signature(block)}
            data = _event("content_block_delta", index=block.index, delta=delta)
        return data + _event("content_block_stop", index=block.index)

    def end(self):
        delta = {"stop_reason": self._stop_reason(), "stop_sequence": None}
        return _event("message_delta", delta=delta, usage=self._usage()) + _event("message_stop")

    def fail(self, error):
        return sse(self.error_body(error), "error")

    def whole(self):
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": [
                _content(block, block.kind == "think" and self._signature(block)) for block in self.blocks
            ],
            "stop_reason": self._stop_reason(),
            "stop_sequence": None,
            "usage": self._usage(),
            **({"input_transformations": self._dropped} if self._dropped else {}),
        }

    def _stop_reason(self):
        return "max_tokens" if self.incomplete else "tool_use" if self.calls else "end_turn"

    def _usage(self):
        usage = self.usage
        return {
            "input_tokens": usage.input - usage.cache_read - usage.cache_write,
            "cache_read_input_tokens": usage.cache_read,
            "cache_creation_input_tokens": usage.cache_write,
            "output_tokens": usage.output,
        }


def _event(name, **fields):
    return sse({"type": name, **fields}, name)


def _content(block, signature):
    if block.kind == "say":
        return {"type": "text", "text": block.text}
    if block.kind == "think":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    args = parse_args(block.text)
    args = args if isinstance(args, dict) else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": args}


def _read_source(kind, source, place):
    if source["type"] == "text":
        if source["media_type"] != "text/plain":
            raise Refusal(
                "unsupported_file", f"{place}.document.source.text.media_type: Input should be 'text/plain'"
            )
        return File("text/plain", source["data"].encode())
    if source["type"] != "base64":
        return File("", None)
    supported = IMAGES if kind == "image" else ("application/pdf",)
    unsupported = (
        f"{place}.{kind}.source.base64.media_type: Input should be {' or '.join(map(repr, supported))}"
    )
    corrupt = "Could not process image" if kind == "image" else "The PDF specified was not valid."
    return read_file(source["media_type"], source["data"], supported, unsupported, corrupt)
