"""OpenAI Chat Completions."""

import time

from tests.providers.files import decode_base64
from tests.providers.formats.base import as_parts, new_id, parse_args, sse, text_of
from tests.providers.formats.openai import OpenAI, read_document, read_image
from tests.providers.model import Call, File, Refusal, Result, Say, Think, User

_FIELDS = {"say": "content", "think": "reasoning_content"}


class Chat(OpenAI):
    name = "chat"
    path = r"/chat/completions$"
    call_without_result = (
        "An assistant message with 'tool_calls' must be followed by tool messages responding to each "
        "'tool_call_id'. The following tool_call_ids did not have response messages: {}"
    )
    result_without_call = (
        "Invalid parameter: messages with role 'tool' must be a response to a preceeding message with "
        "'tool_calls'."
    )

    def read(self):
        request, body = self.request, self.request.body
        choice = body.get("tool_choice")
        self.read_options(
            [tool["function"] for tool in body.get("tools") or [] if "function" in tool],
            choice.get("function", {}).get("name") if isinstance(choice, dict) else None,
            body.get("response_format") or {},
        )
        if body.get("stream_options") and not request.stream:
            raise Refusal("malformed", "'stream_options' is only allowed when 'stream' is enabled.")
        follows_calls = False
        for message in body["messages"]:
            # Unlike the other formats, this one never joins neighbouring messages of one role.
            if follows_calls and message["role"] != "tool":
                self.check_pairs()
            follows_calls = bool(message.get("tool_calls"))
            self._read_message(message)
        self.check_pairs()

    def _read_message(self, message):
        request, content = self.request, message.get("content")
        if content is None and not message.get("tool_calls"):
            raise Refusal("empty_message", "Invalid value for 'content': expected a string, got null.")
        match message["role"]:
            case "system" | "developer":
                request.system += text_of(content)
            case "tool":
                request.add(Result(message["tool_call_id"], text_of(content)))
            case "user":
                for part in as_parts(content):
                    request.add(_read_part(part))
            case _:
                if message.get("tool_calls") == []:
                    raise Refusal("empty_message", "Invalid 'tool_calls': empty array.")
                if thought := message.get("reasoning_content"):
                    request.add(Think(thought))
                request.add(Say(text_of(content)))
                for call in message.get("tool_calls") or []:
                    function = call["function"]
                    request.add(Call(function["name"], parse_args(function["arguments"]), call["id"]))

    def begin(self):
        self._head = {"id": new_id("chatcmpl"), "created": int(time.time()), "model": self.request.model}
        return self._chunk({"role": "assistant", "content": ""})

    def open(self, block):
        return self._call_chunk(_call(block)) if block.kind == "call" else b""

    def delta(self, block, text):
        if block.kind == "call":
            return self._call_chunk({"function": {"arguments": text}})
        return self._chunk({_FIELDS[block.kind]: text})

    def end(self):
        data = self._chunk({}, self._finish_reason())
        if (self.request.body.get("stream_options") or {}).get("include_usage"):
            data += self._event(choices=[], usage=self._usage())
        return data + b"data: [DONE]\n\n"

    def fail(self, error):
        return sse(self.error_body(error))

    def whole(self):
        message = {"role": "assistant", "content": None, "refusal": None}
        for kind, field in _FIELDS.items():
            if text := "".join(block.text for block in self.blocks if block.kind == kind):
                message[field] = text
        if self.calls:
            message["tool_calls"] = [_call(block) for block in self.calls]
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason(), "logprobs": None}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": self._usage()}

    def _event(self, **fields):
        return sse({**self._head, "object": "chat.completion.chunk", **fields})

    def _chunk(self, delta, finish_reason=None):
        return self._event(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _call_chunk(self, fields):
        return self._chunk({"tool_calls": [{"index": len(self.calls) - 1, **fields}]})

    def _finish_reason(self):
        return "length" if self.incomplete else "tool_calls" if self.calls else "stop"

    def _usage(self):
        usage = self.usage
        return {
            "prompt_tokens": usage.input,
            "completion_tokens": usage.output,
            "total_tokens": usage.input + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cache_read},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def _call(block):
    return {
        "id": block.call_id,
        "type": "function",
        "function": {"name": block.name, "arguments": block.text},
    }


def _read_part(part):
    match part["type"]:
        case "text":
            return User(part["text"])
        case "image_url":
            return read_image(part["image_url"]["url"])
        case "file":
            return read_document(part["file"].get("file_data"))
        case "input_audio":
            return File(f"audio/{part['input_audio']['format']}", decode_base64(part["input_audio"]["data"]))
    raise Refusal("malformed", f"Invalid value: '{part['type']}'.")
