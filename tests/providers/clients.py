"""Each provider's own client, behind one function, for the stand-in's tests.

`ask(history, stream)` takes a list of the format's own messages. It gives what the client made of the reply,
and the messages that a caller would add to the history for it.
"""

import base64
import json
from dataclasses import dataclass

import anthropic
import openai
from google import genai

from tests.providers import API_KEY, MODELS, Call

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 3}}, "required": ["a"]}


@dataclass
class Answer:
    text: str
    calls: list
    # The input and output tokens, with the cache and the reasoning counted in.
    usage: tuple
    incomplete: bool
    messages: list
    id: str = ""


def _encoded(data):
    return base64.b64encode(data).decode()


def _plain(model):
    return model.model_dump(mode="json", exclude_none=True)


class AnthropicClient:
    def __init__(self, url, key=API_KEY):
        self.client = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)

    def user(self, text):
        return {"role": "user", "content": text}

    def file(self, media_type, data):
        source = {"type": "base64", "media_type": media_type, "data": _encoded(data)}
        return self.user([{"type": "image", "source": source}])

    def result(self, call, text):
        return self.user([{"type": "tool_result", "tool_use_id": call.id, "content": text}])

    def ask(self, history, stream=False, **options):
        tools = [{"name": "add", "input_schema": SCHEMA}]
        options = {
            "model": MODELS["anthropic"],
            "max_tokens": 99,
            "tools": tools,
            "messages": history,
            **options,
        }
        if stream:
            with self.client.messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**options)
        usage = reply.usage
        cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        return Answer(
            "".join(block.text for block in reply.content if block.type == "text"),
            [Call(block.name, block.input, block.id) for block in reply.content if block.type == "tool_use"],
            (usage.input_tokens + cached, usage.output_tokens),
            reply.stop_reason == "max_tokens",
            [{"role": "assistant", "content": [_plain(block) for block in reply.content]}],
        )


class ChatClient:
    def __init__(self, url, key=API_KEY):
        # With this option the client checks each reply and event against its types.
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
        )

    user = AnthropicClient.user

    def file(self, media_type, data):
        return self.user(
            [{"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{_encoded(data)}"}}]
        )

    def result(self, call, text):
        return {"role": "tool", "tool_call_id": call.id, "content": text}

    def ask(self, history, stream=False, **options):
        tools = [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]
        options = {"model": MODELS["chat"], "tools": tools, "messages": history, **options}
        if stream:
            with self.client.chat.completions.stream(
                **options, stream_options={"include_usage": True}
            ) as events:
                reply = events.until_done().current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**options)
        (choice,) = reply.choices
        calls = choice.message.tool_calls or []
        return Answer(
            choice.message.content or "",
            [Call(call.function.name, json.loads(call.function.arguments), call.id) for call in calls],
            (reply.usage.prompt_tokens, reply.usage.completion_tokens),
            choice.finish_reason == "length",
            [_plain(choice.message)],
        )


class ResponsesClient(ChatClient):
    def file(self, media_type, data):
        return self.user([{"type": "input_image", "image_url": f"data:{media_type};base64,{_encoded(data)}"}])

    def result(self, call, text):
        return {"type": "function_call_output", "call_id": call.id, "output": text}

    def ask(self, history, stream=False, **options):
        tools = [{"type": "function", "name": "add", "parameters": SCHEMA, "strict": False}]
        options = {"model": MODELS["responses"], "tools": tools, "input": history, **options}
        if stream:
            with self.client.responses.stream(**options) as events:
                reply = list(events)[-1].response
        else:
            reply = self.client.responses.create(**options)
        if reply.status == "failed":
            raise RuntimeError(reply.error.message)
        calls = [item for item in reply.output if item.type == "function_call"]
        return Answer(
            reply.output_text,
            [Call(call.name, json.loads(call.arguments), call.call_id) for call in calls],
            (reply.usage.input_tokens, reply.usage.output_tokens),
            reply.status == "incomplete",
            [_plain(item) for item in reply.output],
            reply.id,
        )


class GeminiClient:
    def __init__(self, url, key=API_KEY):
        options = {"base_url": url, "retry_options": {"attempts": 1}}
        self.client = genai.Client(api_key=key, vertexai=False, http_options=options)

    def user(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    def file(self, media_type, data):
        return {"role": "user", "parts": [{"inline_data": {"mime_type": media_type, "data": data}}]}

    def result(self, call, text):
        response = {"id": call.id, "name": call.name, "response": {"result": text}}
        return {"role": "user", "parts": [{"function_response": response}]}

    def ask(self, history, stream=False, model=MODELS["gemini"], **config):
        tools = [{"function_declarations": [{"name": "add", "parameters_json_schema": SCHEMA}]}]
        options = {"model": model, "contents": history, "config": config or {"tools": tools}}
        models = self.client.models
        chunks = (
            list(models.generate_content_stream(**options))
            if stream
            else [models.generate_content(**options)]
        )
        parts = [part for chunk in chunks for part in chunk.parts]
        calls = [part.function_call for part in parts if part.function_call]
        usage = chunks[-1].usage_metadata
        return Answer(
            "".join(part.text or "" for part in parts if not part.thought),
            [Call(call.name, call.args, call.id) for call in calls],
            (usage.prompt_token_count, usage.candidates_token_count + (usage.thoughts_token_count or 0)),
            chunks[-1].candidates[0].finish_reason == "MAX_TOKENS",
            [{"role": "model", "parts": [part.model_dump(exclude_none=True) for part in parts]}],
        )


class InteractionsClient(GeminiClient):
    def user(self, text):
        return {"type": "user_input", "content": [{"type": "text", "text": text}]}

    def file(self, media_type, data):
        return {
            "type": "user_input",
            "content": [{"type": "image", "mime_type": media_type, "data": _encoded(data)}],
        }

    def result(self, call, text):
        return {"type": "function_result", "call_id": call.id, "name": call.name, "result": text}

    def ask(self, history, stream=False, **options):
        tools = [{"type": "function", "name": "add", "parameters": SCHEMA}]
        options = {"model": MODELS["interactions"], "tools": tools, "input": history, **options}
        reply = self.client.interactions.create(**options, stream=stream)
        reply, steps = self._gather(reply) if stream else (reply, [_plain(step) for step in reply.steps])
        usage = reply.usage
        return Answer(
            "".join(part["text"] for step in steps for part in step.get("content", [])),
            [Call(step["name"], step["arguments"], step["id"]) for step in steps if "arguments" in step],
            (usage.total_input_tokens, usage.total_output_tokens + usage.total_thought_tokens),
            reply.status == "incomplete",
            steps,
            reply.id,
        )

    def _gather(self, events):
        steps, arguments = [], ""
        for event in events:
            match event.event_type, getattr(event, "delta", None) and event.delta.type:
                case "error", _:
                    raise RuntimeError(event.error.message)
                case "step.start", _:
                    steps.append(_plain(event.step))
                case "step.stop", _ if arguments:
                    steps[-1]["arguments"], arguments = json.loads(arguments), ""
                case _, "arguments_delta":
                    arguments += event.delta.arguments
                case _, "text":
                    steps[-1].setdefault("content", []).append(_plain(event.delta))
                case _, "thought_summary":
                    steps[-1].setdefault("summary", []).append(_plain(event.delta.content))
                case _, "thought_signature":
                    steps[-1]["signature"] = event.delta.signature
        return event.interaction, steps


CLIENTS = {
    "anthropic": AnthropicClient,
    "chat": ChatClient,
    "gemini": GeminiClient,
    "interactions": InteractionsClient,
    "responses": ResponsesClient,
}
