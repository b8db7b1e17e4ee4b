"""Gemini's Interactions API, as far as ADK uses it."""

from tests.providers.formats.base import as_parts, new_id, parse_args, sse, text_of
from tests.providers.formats.google import SIGNATURE, Google, read_file
from tests.providers.model import Call, File, Refusal, Result, Say, Think, User


class Interactions(Google):
    name = "interactions"
    path = r"/interactions$"
    signed_entry = Think

    def read(self):
        request, body = self.request, self.request.body
        request.model, request.stream = body.get("model") or body["agent"], bool(body.get("stream"))
        request.system = body.get("system_instruction") or ""
        functions = [tool for tool in body.get("tools") or [] if tool["type"] == "function"]
        request.tools = {function["name"]: function.get("parameters") or {} for function in functions}
        if isinstance(response_format := body.get("response_format"), dict):
            request.schema = response_format.get("schema", response_format)
        previous = body.get("previous_interaction_id")
        if previous and previous not in self.kept:
            raise Refusal("unknown_previous", "Requested entity was not found.", 404)
        self._history = [*self.kept.get(previous, []), *as_parts(body["input"])]
        for step in self._history:
            self._read_step(step)
        self.check_pairs()
        self.check_signatures()

    def _read_step(self, step):
        request = self.request
        match step["type"]:
            case "user_input":
                for content in as_parts(step["content"]):
                    self._read_step(content)
            case "text":
                request.add(User(step["text"]))
            case "image" | "audio" | "video" | "document":
                media_type = step.get("mime_type", "")
                request.add(read_file(media_type, step["data"]) if "data" in step else File(media_type, None))
            case "model_output":
                request.add(Say(text_of(step["content"])))
            case "thought":
                request.add(Think(text_of(step.get("summary")), step.get("signature", "")))
            case "function_call":
                request.add(Call(step["name"], step["arguments"], step["id"]))
            case "function_result":
                request.add(Result(step["call_id"], step["result"]))

    def begin(self):
        self._id, self._steps = new_id("interaction"), []
        return _event("interaction.created", interaction=self._interaction("in_progress"))

    def open(self, block):
        data = b""
        # The signature travels in a thought, so a step that calls a tool always has one.
        if block.kind == "call" and all(step["type"] != "thought" for step in self._steps):
            data = self._start({"type": "thought"}) + self._stop()
        if block.kind == "call":
            step = {"type": "function_call", "id": block.call_id, "name": block.name, "arguments": {}}
        else:
            step = {"type": "thought" if block.kind == "think" else "model_output"}
        return data + self._start(step)

    def delta(self, block, text):
        if block.kind == "call":
            return self._delta(type="arguments_delta", arguments=text)
        if block.kind == "think":
            return self._delta(type="thought_summary", content=as_parts(text)[0])
        return self._delta(type="text", text=text)

    def close(self, block):
        field = {"say": "content", "think": "summary", "call": "arguments"}[block.kind]
        self._steps[-1][field] = (parse_args if block.kind == "call" else as_parts)(block.text)
        return self._stop()

    def end(self):
        if self.request.body.get("store") is not False:
            self.kept[self._id] = self._history + self._steps
        return _event("interaction.completed", interaction={**self.whole(), "steps": None})

    def fail(self, error):
        return _event(
            "error", error={"code": self.error_body(error)["error"]["status"], "message": error.message}
        )

    def whole(self):
        usage = self.usage
        counts = {
            "total_input_tokens": usage.input,
            "total_output_tokens": usage.output - usage.reasoning,
            "total_thought_tokens": usage.reasoning,
            "total_cached_tokens": usage.cache_read,
            "total_tokens": usage.input + usage.output,
        }
        status = "incomplete" if self.incomplete else "requires_action" if self.calls else "completed"
        return {**self._interaction(status), "steps": self._steps, "usage": counts}

    def _interaction(self, status):
        return {"id": self._id, "object": "interaction", "model": self.request.model, "status": status}

    def _start(self, step):
        self._steps.append(step)
        return _event("step.start", index=len(self._steps) - 1, step=step)

    def _delta(self, **delta):
        return _event("step.delta", index=len(self._steps) - 1, delta=delta)

    def _stop(self):
        data = b""
        if self._steps[-1]["type"] == "thought":
            self._steps[-1]["signature"] = SIGNATURE
            data = self._delta(type="thought_signature", signature=SIGNATURE)
        return data + _event("step.stop", index=len(self._steps) - 1)


def _event(name, **fields):
    return sse({"event_type": name, **fields}, name)
