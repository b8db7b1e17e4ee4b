"""Gemini's generateContent, streamGenerateContent and cachedContents."""

import re
from datetime import UTC, datetime, timedelta

from tests.providers.formats.base import new_id, parse_args, sse, text_of
from tests.providers.formats.google import SIGNATURE, Google, read_file
from tests.providers.model import Call, File, Refusal, Result, Say, Think, User

_CACHED_FIELDS = ("systemInstruction", "tools", "toolConfig")


def _camel(fields):
    """The API takes each field's name in either spelling, and clients mix them."""
    return {
        re.sub(r"_(.)", lambda match: match[1].upper(), key) if "_" in key else key: value
        for key, value in (fields or {}).items()
        if value is not None
    }


class Gemini(Google):
    name = "gemini"
    path = r"/models/([^/:]+):(streamG|g)enerateContent"
    managed_path = r"/cachedContents(/[^/]+)?$"
    signed_entry = Call

    def manage(self, method):
        name = "cachedContents" + self.request.path.partition("?")[0].partition("/cachedContents")[2]
        if method == "POST":
            name = f"cachedContents/{new_id('cache')}"
            self.kept[name] = _camel(self.request.body)
        cache = self._cache(name)
        if method == "DELETE":
            del self.kept[name]
            return {}
        expiry = datetime.now(UTC) + timedelta(seconds=float(cache.get("ttl", "3600s").removesuffix("s")))
        usage = {"totalTokenCount": len(str(cache)) // 4}
        return {
            "name": name,
            "model": cache["model"],
            "expireTime": expiry.isoformat(),
            "usageMetadata": usage,
        }

    def _cache(self, name):
        if name not in self.kept:
            raise Refusal("unknown_cache", "CachedContent not found (or permission denied)", 403)
        return self.kept[name]

    def read(self):
        request, body = self.request, _camel(self.request.body)
        request.model = re.search(self.path, request.path)[1]
        request.stream = ":stream" in request.path
        if not body.get("contents"):
            raise Refusal("empty_message", "* GenerateContentRequest.contents: contents is not specified")
        if "cachedContent" in body:
            cache = self._cache(body["cachedContent"])
            if any(body.get(field) for field in _CACHED_FIELDS):
                message = "CachedContent can not be used with system_instruction, tools or tool_config."
                raise Refusal("malformed", message)
            body = {**body, **cache, "contents": cache.get("contents", []) + body["contents"]}
        self._read_options(body)
        self._unanswered = []
        for content in body["contents"]:
            if not content.get("parts"):
                raise Refusal(
                    "empty_message", "* GenerateContentRequest.contents: contents.parts must not be empty."
                )
            for part in content["parts"]:
                self._read_part(content.get("role"), _camel(part))
        self.check_pairs()
        self.check_signatures()

    def _read_options(self, body):
        request = self.request
        request.system = text_of(body.get("systemInstruction", {}).get("parts"))
        for tool in body.get("tools", []):
            for function in map(_camel, _camel(tool).get("functionDeclarations", [])):
                request.tools[function["name"]] = function.get(
                    "parametersJsonSchema", function.get("parameters", {})
                )
        calling = _camel(_camel(body.get("toolConfig")).get("functionCallingConfig"))
        if calling.get("mode") == "ANY":
            request.must_call = calling.get("allowedFunctionNames") or list(request.tools)
        config = _camel(body.get("generationConfig"))
        if config.get("responseMimeType") == "application/json":
            request.schema = config.get("responseJsonSchema", config.get("responseSchema", {}))

    def _read_part(self, role, part):
        request, signature = self.request, part.get("thoughtSignature", "")
        if call := part.get("functionCall"):
            call_id = call.get("id") or f"unnamed_{len(request.entries)}"
            self._unanswered.append(Call(call["name"], call.get("args") or {}, call_id, signature))
            request.add(self._unanswered[-1])
        elif response := part.get("functionResponse"):
            request.add(Result(self._answered_id(response), response.get("response")))
        elif blob := _camel(part.get("inlineData")):
            request.add(read_file(blob.get("mimeType", ""), blob.get("data", "")))
        elif "fileData" in part:
            request.add(File(_camel(part["fileData"]).get("mimeType", ""), None))
        elif part.get("thought"):
            request.add(Think(part.get("text", ""), signature))
        elif "text" in part:
            request.add((Say if role == "model" else User)(part["text"]))
        elif not part:
            raise Refusal("empty_message", "required oneof field 'data' must have one initialized field")

    def _answered_id(self, response):
        """Ids are optional here, so a result without a known one answers the first open call of its tool."""
        calls = [call for call in self._unanswered if call.name == response["name"]]
        if not calls:
            return ""
        call = min(calls, key=lambda call: call.id != response.get("id"))
        self._unanswered.remove(call)
        return call.id

    def begin(self):
        self._id = new_id("response")
        return b""

    def delta(self, block, text):
        return b"" if block.kind == "call" else sse(self._response([self._part(block, text)]))

    def close(self, block):
        return sse(self._response([self._part(block, block.text)])) if block.kind == "call" else b""

    def end(self):
        return sse(self._response([{"text": ""}], last=True))

    def fail(self, error):
        return sse(self.error_body(error))

    def whole(self):
        return self._response([self._part(block, block.text) for block in self.blocks], last=True)

    def _part(self, block, text):
        if block.kind != "call":
            return {"text": text, "thought": True} if block.kind == "think" else {"text": text}
        args = parse_args(text)
        if not isinstance(args, dict):
            # Gemini sends a call whole or not at all.
            return {"text": ""}
        call = {"name": block.name, "args": args} | ({} if self.before_gemini_3 else {"id": block.call_id})
        return {"functionCall": call} | ({"thoughtSignature": SIGNATURE} if block is self.calls[0] else {})

    def _response(self, parts, last=False):
        usage = self.usage
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        counts = {"promptTokenCount": usage.input, "totalTokenCount": usage.input}
        if last:
            candidate["finishReason"] = "MAX_TOKENS" if self.incomplete else "STOP"
            counts |= {
                "candidatesTokenCount": usage.output - usage.reasoning,
                "thoughtsTokenCount": usage.reasoning,
                "cachedContentTokenCount": usage.cache_read,
                "totalTokenCount": usage.input + usage.output,
            }
        return {
            "candidates": [candidate],
            "usageMetadata": {name: count for name, count in counts.items() if count},
            "modelVersion": self.request.model,
            "responseId": self._id,
        }
