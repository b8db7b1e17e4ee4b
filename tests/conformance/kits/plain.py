"""An agent loop written on the plain API and OpenAI's own client."""

import asyncio
import base64
import inspect
import json
from dataclasses import astuple

from openai import AsyncOpenAI
from pydantic import TypeAdapter

from runcontrol_server.agent import ToolCall, current_run, replayable, safety_of
from tests.conformance import tools
from tests.providers import API_KEY, MODELS

CAPABILITIES = {
    "reasoning",
    "files",
    "usage",
    "approvals",
    "edits",
    "structured_output",
    "state",
    "shared_state",
    "artifacts",
    "steps",
}
PROVIDERS = ["chat"]

completions = AsyncOpenAI(api_key=API_KEY).chat.completions


async def remember(key: str, value: str):
    current_run().state[key] = value
    return "remembered"


async def recall(key: str):
    return tools.found(current_run().state.get(key))


async def save(name: str, text: str):
    current_run().artifacts.save(name, text.encode(), "text/plain")
    return "saved"


async def load(name: str):
    data = await current_run().artifacts.load(name)
    return tools.found(data and data.decode())


TOOLS = {tool.__name__: tool for tool in [*tools.FREE, tools.guarded, remember, recall, save, load]}
PARAMETERS = {name: TypeAdapter(tool).json_schema() for name, tool in TOOLS.items()}
OFFERED = [
    {"type": "function", "function": {"name": name, "parameters": schema}}
    for name, schema in PARAMETERS.items()
]


def user_message(text, images):
    urls = [f"data:{media_type};base64,{base64.b64encode(data).decode()}" for media_type, data in images]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"role": "user", "content": [{"type": "text", "text": text}, *parts]}


def assistant_message(text, calls):
    made = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.args)},
        }
        for call in calls
    ]
    return {"role": "assistant", "content": text or None, **({"tool_calls": made} if made else {})}


def tool_message(call_id, value):
    content = value if isinstance(value, str) else json.dumps(value)
    return {"role": "tool", "tool_call_id": call_id, "content": content}


async def opening(run):
    prompt = []
    for message in run.history:
        if message.role == "user":
            images = [(blob.media_type, await run.read_blob(blob)) for blob in message.files]
            prompt.append(user_message(message.text, images))
        elif message.role == "assistant":
            prompt.append(assistant_message(message.text, message.tool_calls))
        elif message.role == "tool":
            prompt.append(tool_message(message.tool_result.call_id, message.tool_result.value))
    if not run.answers:
        prompt.append(
            user_message(run.input.text, [(file.media_type, file.data) for file in run.input.files])
        )
    return prompt


async def ask_model(run, prompt, **options):
    """Says the reply as it comes, and gives its text and its calls."""
    stream = await completions.create(
        model=MODELS["chat"], messages=prompt, stream=True, stream_options={"include_usage": True}, **options
    )
    text, calls = "", {}
    async with stream:
        async for chunk in stream:
            if chunk.usage:
                run.add_usage(chunk.usage.prompt_tokens, chunk.usage.completion_tokens, model=chunk.model)
            for delta in (choice.delta for choice in chunk.choices):
                run.say(getattr(delta, "reasoning_content", ""), reasoning=True)
                run.say(delta.content or "")
                text += delta.content or ""
                for piece in delta.tool_calls or ():
                    calls.setdefault(piece.index, []).append(piece)
    return text, [joined(pieces, run.agent) for pieces in calls.values()]


def joined(pieces, author):
    args = json.loads("".join(piece.function.arguments or "" for piece in pieces))
    return ToolCall(pieces[0].id, pieces[0].function.name, args, author)


async def execute(run, call):
    function = TOOLS[call.name]
    use = run.tool(call.name, call.args, id=call.id, safety=safety_of(function))
    if not use.recall():
        async with use:
            if inspect.iscoroutinefunction(function):
                use.result = await function(**call.args)
            else:
                use.result = await asyncio.to_thread(function, **call.args)
    return tool_message(call.id, use.result)


async def next_reply(run, prompt, earlier):
    """The model is asked only for a reply that no earlier attempt has recorded."""
    if record := next(earlier, None):
        text, calls = json.loads(record)
        return text, [ToolCall(*call) for call in calls]
    async with run.step():
        text, calls = await ask_model(run, prompt, tools=OFFERED)
        with run.together():
            run.end_message()
            run.record(json.dumps([text, [astuple(call) for call in calls]]).encode())
    return text, calls


@replayable
async def agent(run):
    prompt = await opening(run)
    prompt += [await execute(run, answer.call) for answer in run.answers if answer.approved]
    earlier = (record for attempt in run.attempts for record in attempt.records)
    while True:
        text, calls = await next_reply(run, prompt, earlier)
        prompt.append(assistant_message(text, calls))
        gated = [call for call in calls if call.name == "guarded"]
        prompt += await asyncio.gather(*(execute(run, call) for call in calls if call not in gated))
        for call in gated:
            run.request_approval(run.tool(call.name, call.args, id=call.id), parameters=PARAMETERS[call.name])
        if gated or not calls:
            return


async def typed(run):
    schema = {"name": "verdict", "schema": tools.Verdict.model_json_schema()}
    response_format = {"type": "json_schema", "json_schema": schema}
    text, _ = await ask_model(run, await opening(run), response_format=response_format)
    run.set_output(json.loads(text))
