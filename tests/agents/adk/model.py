"""A model inside the agent's process, for the tests in which no provider's client can matter."""

import json
import re
from contextlib import aclosing

from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

from tests.conformance import script
from tests.conformance.tools import echo as echo


def entries(contents):
    for content in contents:
        for part in content.parts:
            if call := part.function_call:
                yield script.call(call.id, call.name, call.args)
            elif response := part.function_response:
                yield script.result(response.id, response.response)
            elif part.inline_data:
                yield script.file(part.inline_data.mime_type, part.inline_data.data)
            elif not part.thought:
                yield (script.user if content.role == "user" else script.assistant)(part.text)


def reply(*parts, **fields):
    return LlmResponse(content=types.Content(role="model", parts=parts), **fields)


class Actor(BaseLlm):
    """A message that is a JSON object holds a script for each agent, by name."""

    model: str = "actor"

    @classmethod
    def supported_models(cls):
        return ["actor"]

    def prompt(self, request):
        name = request.config.labels["adk_agent_name"]
        prompt = []
        for entry in entries(request.contents):
            if entry[0] == "user" and entry[1].startswith('{"scripts"'):
                entry = ["user", json.dumps(json.loads(entry[1])["scripts"].get(name, []))]
            elif entry[0] == "user" and re.match(r"For context|\[\w+\] ", entry[1]):
                entry = ["context", entry[1]]
            prompt.append(entry)
        return prompt

    async def generate_content_async(self, llm_request, stream=False):
        thought, text, calls = "", "", []
        async with aclosing(script.play(self.prompt(llm_request), llm_request.tools_dict)) as pieces:
            async for piece in pieces:
                match piece:
                    case script.Think():
                        thought += piece.text
                    case script.Say():
                        text += piece.text
                    case script.Call():
                        calls.append(types.Part(function_call=piece._asdict()))
                if stream and isinstance(piece, script.Think | script.Say):
                    yield reply(
                        types.Part(text=piece.text, thought=isinstance(piece, script.Think)), partial=True
                    )
        parts = [types.Part(text=thought, thought=True), types.Part(text=text)]
        yield reply(*(part for part in parts if part.text), *calls)
