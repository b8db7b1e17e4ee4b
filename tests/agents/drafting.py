"""Plain agents that use what adapters use: withdrawal, settings, usage, repair and providers' clients."""

import json
import os

from runcontrol_server.adapters.common.files import left_out_note
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.adapters.common.state import StateMirror
from runcontrol_server.agent import Agent, ProviderError
from tests.agents.scripted import Steps

HALF = "\ud83d"


class MoreSteps(Steps):
    async def withdraw(self):
        self.run.withdraw_message()

    async def mode(self):
        self.run.emit("streams_tokens", self.run.streams_tokens)

    async def settings(self):
        self.run.emit("settings", self.run.input.settings)

    async def usage(self, arguments):
        self.run.add_usage(**arguments)

    async def unknown_usage(self):
        self.run.add_unknown_usage(model="quiet")

    async def halves(self):
        async with self.run.tool("list", {"after": HALF}) as use:
            use.result = {"files": [os.fsdecode(b"report-\xe9.txt")], "count": 1}
        self.run.say(f"Done {HALF}")
        self.run.set_output([HALF])

    async def read(self):
        self.run.emit("read", [file.as_text() for file in self.run.input.files])

    async def refused(self, status, code=""):
        raise ProviderError(status, code)

    async def repair(self):
        repair = Repair(self.run, self.run.past)
        self.run.emit("notes", [left_out_note(file) for file in await repair.refused_files()])
        self.run.emit("kept", [file.name for input in await repair.missed() for file in input.files])
        self.run.emit("unfinished", repair.unfinished_texts(self.run.agent))

    async def mirror(self, *versions):
        mirror = StateMirror(self.run)
        for values in versions:
            mirror.replace(values)


async def agent(run):
    steps = MoreSteps(run)
    if run.answers:
        run.emit("refusals", [[answer.denial_reason, answer.refusal] for answer in run.answers])
        await steps.play(["settings"], ["mode"])
    else:
        await steps.play(*json.loads(run.input.text))


careful = Agent(agent, "plain", checks_replies=True)


def ask_provider(run):
    """Calls the real client that the input names, at the input's address."""
    client, url, key = run.input.data
    prompt = [{"role": "user", "content": "my private prompt"}]
    if client == "openai":
        import openai

        openai.OpenAI(base_url=url, api_key=key, max_retries=0).chat.completions.create(
            model="m", messages=prompt
        )
    elif client == "anthropic":
        import anthropic

        messages = anthropic.Anthropic(base_url=url, api_key=key, max_retries=0).messages
        list(messages.create(model="m", messages=prompt, max_tokens=9, stream=True))
    elif client == "gemini":
        from google import genai

        with genai.Client(api_key=key, http_options={"base_url": url}) as gemini:
            gemini.models.generate_content(model="m", contents="my private prompt")
    elif client == "pydantic-ai":
        import openai
        import pydantic_ai
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0))
        return pydantic_ai.Agent(OpenAIChatModel("m", provider=provider)).run("my private prompt")
    else:
        import httpx

        httpx.post(url).raise_for_status()
    return None
