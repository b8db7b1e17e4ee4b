"""A model inside the agent's process, for the tests in which no provider's client can matter.

It reports each prompt as a Custom event, unless "quiet" precedes the script.
"""

import asyncio
import json
import re
from uuid import uuid4

from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

from runcontrol_server.agent import current_run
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
        prompt = self.prompt(llm_request)
        asked = next(entry for entry in reversed(prompt) if entry[0] == "user")
        if not asked[1].startswith("quiet"):
            current_run().emit("prompt", script.report(prompt, llm_request.tools_dict))
        asked[1] = asked[1].removeprefix("quiet")
        thought, text, calls = "", "", []
        for action in script.next_actions(prompt):
            match action:
                case ["think", piece]:
                    thought += piece
                case ["say", piece]:
                    text += piece
                case ["call", name, args]:
                    made = {"id": f"call_{uuid4().hex[:16]}", "name": name, "args": args}
                    calls.append(types.Part(function_call=made))
                case ["pause", seconds]:
                    await asyncio.sleep(seconds)
                case ["hang"]:
                    await script.hang()
                case ["fail"]:
                    raise RuntimeError("the model broke")
                case _:
                    raise ValueError(f"This model cannot play {action}")
            if stream and action[0] in ("think", "say"):
                yield reply(types.Part(text=piece, thought=action[0] == "think"), partial=True)
        parts = [types.Part(text=thought, thought=True), types.Part(text=text)]
        yield reply(*(part for part in parts if part.text), *calls)
