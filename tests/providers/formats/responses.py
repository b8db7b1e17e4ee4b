"""OpenAI Responses, with the history that the provider keeps."""

import time
from itertools import count, pairwise
from typing import NamedTuple

from tests.providers.formats.base import as_parts, new_id, parse_args, sse, text_of
from tests.providers.formats.openai import OpenAI, read_document, read_image
from tests.providers.model import Call, Refusal, Result, Say, Think, User

_PREFIXES = {"say": "msg", "think": "rs", "call": "fc"}


class _KeptItem(NamedTuple):
    item: dict
    # The id of the reasoning item that came just before it.
    reasoning_id: str | None


class Responses(OpenAI):
    name = "responses"
    path = r"/responses$"
    managed_path = r"/conversations$"
    call_without_result = "No tool output found for function call {}."
    result_without_call = "No tool call found for function call output with call_id {}."

    def manage(self, method):
        conversation_id = new_id("conv")
        self.kept[conversation_id] = self.request.body.get("items") or []
        return {"id": conversation_id, "object": "conversation", "created_at": 0, "metadata": {}}

    def read(self):
        request, body = self.request, self.request.body
        choice, conversation = body.get("tool_choice"), body.get("conversation")
        self.read_options(
            [tool for tool in body.get("tools") or [] if tool["type"] == "function"],
            choice.get("name") if isinstance(choice, dict) else None,
            (body.get("text") or {}).get("format") or {},
        )
        request.system = body.get("instructions") or ""
        self._stores = body.get("store") is not False
        self._conversation = conversation["id"] if isinstance(conversation, dict) else conversation
        previous = body.get("previous_response_id") or self._conversation
        if previous and previous not in self.kept:
            raise Refusal("unknown_previous", f"Previous response with id '{previous}' not found.")
        given = body.get("input") or []
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        given = [self._kept(item).item if item.get("type") == "item_reference" else item for item in given]
        self._items = [*self.kept.get(previous, []), *given]
        for item in self._items:
            self._read_item(item)
        self._check_ids()
        self._check_reasoning(given)
        self.check_pairs()

    def _kept(self, item):
        if item["id"] not in self.kept:
            raise Refusal("unknown_item", f"Item with id '{item['id']}' not found.", 404)
        return self.kept[item["id"]]

    def _read_item(self, item):
        request = self.request
        match item.get("type", "message"), item.get("role"):
            case "function_call", _:
                request.add(Call(item["name"], parse_args(item["arguments"]), item["call_id"]))
            case "function_call_output", _:
                request.add(Result(item["call_id"], text_of(item["output"])))
            case "reasoning", _:
                request.add(Think(text_of(item["summary"]), item.get("encrypted_content") or ""))
            case "message", "assistant":
                request.add(Say(text_of(item["content"])))
            case "message", "user":
                for part in as_parts(item["content"], "input_text"):
                    request.add(_read_part(part))
            case "message", _:
                request.system += text_of(item["content"])

    def _check_ids(self):
        seen = set()
        for item_id in filter(None, (item.get("id") for item in self._items)):
            if item_id in seen:
                raise Refusal("repeated_id", f"Duplicate item found with id {item_id}.")
            seen.add(item_id)

    def _check_reasoning(self, items):
        """A reasoning item and the item that followed it come back together, or not at all."""
        for item, following in pairwise([{}, *items, {}]):
            kept = self.kept.get(following.get("id"))
            needed = kept.reasoning_id if kept else None
            if item.get("type") == "reasoning":
                if item.get("encrypted_content"):
                    paired = following.get("type") == "function_call" or following.get("role") == "assistant"
                else:
                    paired = self._kept(item).item["id"] == needed
                if not paired:
                    message = (
                        "Item '{}' of type 'reasoning' was provided without its required following item."
                    )
                    raise Refusal("orphaned_reasoning", message.format(item.get("id")))
            if needed and needed != item.get("id"):
                message = "Item '{}' of type '{}' was provided without its required 'reasoning' item: '{}'."
                raise Refusal("missing_reasoning", message.format(following["id"], kept.item["type"], needed))

    def begin(self):
        self._id, self._item_ids, self._numbers = new_id("resp"), [], count()
        response = self._response("in_progress", usage=None)
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def open(self, block):
        follows_reasoning = block.index and self.blocks[-2].kind == "think"
        self._item_ids.append(new_id(_PREFIXES[block.kind]))
        item = self._item(block, done=False)
        if self._stores:
            self.kept[item["id"]] = _KeptItem(item, self._item_ids[-2] if follows_reasoning else None)
        data = self._event("output_item.added", output_index=block.index, item=item)
        return data + self._part_event(block, "added")

    def delta(self, block, text):
        return self._text_event(block, "delta", delta=text)

    def close(self, block):
        item = self._item(block)
        if self._stores:
            self.kept[item["id"]].item.update(item)
        fields = (
            {"arguments": block.text, "name": block.name} if block.kind == "call" else {"text": block.text}
        )
        data = self._text_event(block, "done", **fields) + self._part_event(block, "done")
        return data + self._event("output_item.done", output_index=block.index, item=item)

    def end(self):
        response = self.whole()
        if self._stores:
            self.kept[self._conversation or self._id] = self._items + response["output"]
        return self._event(response["status"], response=response)

    def fail(self, error):
        return self._event("failed", response=self.failed(error)[1])

    def whole(self):
        if self.incomplete:
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed")

    def failed(self, error):
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        return 200, self._response("failed", error={"code": code, "message": error.message}, usage=None)

    def _event(self, name, /, **fields):
        name = f"response.{name}"
        return sse({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    def _block_event(self, block, name, /, **fields):
        fields |= {"say": {"content_index": 0}, "think": {"summary_index": 0}}.get(block.kind, {})
        return self._event(name, item_id=self._item_ids[block.index], output_index=block.index, **fields)

    def _text_event(self, block, stage, **fields):
        if block.kind == "say":
            return self._block_event(block, f"output_text.{stage}", logprobs=[], **fields)
        name = "reasoning_summary_text" if block.kind == "think" else "function_call_arguments"
        return self._block_event(block, f"{name}.{stage}", **fields)

    def _part_event(self, block, stage):
        if block.kind == "call":
            return b""
        name = "content_part" if block.kind == "say" else "reasoning_summary_part"
        return self._block_event(block, f"{name}.{stage}", part=_part(block))

    def _item(self, block, done=True):
        item_id, status = self._item_ids[block.index], "completed" if done else "in_progress"
        parts = [_part(block)] if done else []
        if block.kind == "say":
            return {"type": "message", "id": item_id, "status": status, "role": "assistant", "content": parts}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return {"type": "function_call", "id": item_id, "status": status, **call}
        item = {"type": "reasoning", "id": item_id, "summary": parts}
        if "reasoning.encrypted_content" in (self.request.body.get("include") or []):
            item["encrypted_content"] = f"encrypted_{item_id}"
        return item

    def _response(self, status, **fields):
        body, usage = self.request.body, self.usage
        return {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "status": status,
            "model": self.request.model,
            "output": [self._item(block) for block in self.blocks],
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": True,
            "previous_response_id": body.get("previous_response_id"),
            "conversation": self._conversation and {"id": self._conversation},
            "store": self._stores,
            "text": body.get("text") or {"format": {"type": "text"}},
            "tool_choice": body.get("tool_choice") or "auto",
            "tools": body.get("tools") or [],
            "metadata": {},
            "usage": {
                "input_tokens": usage.input,
                "output_tokens": usage.output,
                "total_tokens": usage.input + usage.output,
                "input_tokens_details": {
                    "cached_tokens": usage.cache_read,
                    "cache_write_tokens": usage.cache_write,
                },
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            },
            **fields,
        }


def _part(block):
    if block.kind == "think":
        return {"type": "summary_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _read_part(part):
    match part["type"]:
        case "input_text":
            return User(part["text"])
        case "input_image":
            return read_image(part.get("image_url"))
        case "input_file":
            return read_document(part.get("file_data"))
    raise Refusal("malformed", f"Invalid value: '{part['type']}'.")
