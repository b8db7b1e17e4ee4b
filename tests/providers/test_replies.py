"""The providers' own clients understand the stand-in, and it understands them."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from typing import Literal
from unittest.mock import ANY

import httpx
import pytest
from pydantic import BaseModel, Field

from tests.harness import ROOT
from tests.providers import (
    API_KEY,
    PNG,
    Call,
    Cut,
    Fail,
    File,
    Hold,
    HttpError,
    Incomplete,
    Output,
    Result,
    Say,
    Think,
    Usage,
    User,
)
from tests.providers.improvise import example

pytestmark = pytest.mark.xdist_group("providers")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@both_ways
def test_a_reply_reaches_the_client_and_comes_back_as_history(stand_in, client, format_name, stream):
    calls = [Call("add", {"a": 1}, "first"), Call("add", {"a": 2}, "second")]
    usage = Usage(100, 30, cache_read=40, cache_write=10, reasoning=20)
    with stand_in.script([[Think("let me "), Think("see"), "två ", "🙂", *calls, usage], "done"]) as script:
        history = [client.user("go"), client.file("image/png", PNG)]
        answer = client.ask(history, stream)
        assert (answer.text, answer.calls, answer.usage) == ("två 🙂", calls, (100, 30))
        assert not answer.incomplete
        history += [*answer.messages, *(client.result(call, "three") for call in calls)]
        assert client.ask(history, stream).text == "done"
    request = script.requests[-1]
    assert (request.format, request.stream, list(request.tools)) == (format_name, stream, ["add"])
    asked, said = [User("go"), File("image/png", PNG)], [Think("let me see"), Say("två 🙂"), *calls]
    assert request.entries == [*asked, *said, Result("first", ANY), Result("second", ANY)]
    assert "three" in str(request.entries[-1].value)


@both_ways
def test_a_reply_can_run_out_of_tokens(stand_in, client, stream):
    with stand_in.script([["half", Incomplete()]]):
        answer = client.ask([client.user("go")], stream)
    assert (answer.text, answer.incomplete) == ("half", True)


@pytest.mark.parametrize(
    ("reply", "stream", "message"),
    [
        ([HttpError(402, "pay first")], True, "pay first"),
        (["half", Fail(400, "it broke")], True, "it broke"),
        (["half", Fail(400, "it broke")], False, "it broke"),
        (["half", Cut()], True, "incomplete chunked read|Connection error"),
    ],
    ids=["http", "streamed", "whole", "cut"],
)
def test_a_failure_reaches_the_client(stand_in, client, reply, stream, message):
    with stand_in.script([reply]), pytest.raises(Exception, match=message):
        client.ask([client.user("go")], stream)


def test_a_held_reply_goes_on_when_it_is_released(stand_in, client):
    hold = Hold()
    with stand_in.script([["one ", hold, "two"]]), ThreadPoolExecutor() as pool:
        answer = pool.submit(client.ask, [client.user("go")], True)
        assert hold.reached.wait(30) and not answer.done()
        hold.release()
        assert answer.result().text == "one two"
    assert not hold.left.is_set()


def chat_stream(connect):
    chat = connect("chat")
    return chat.client.chat.completions.create(model="any", messages=[chat.user("go")], stream=True)


def test_a_hold_notices_that_the_client_left(stand_in, connect):
    hold = Hold()
    with stand_in.script([["one", hold]]), chat_stream(connect) as chunks:
        assert any(chunk.choices[0].delta.content == "one" for chunk in chunks)
    assert hold.left.wait(30)


def test_a_chat_stream_has_no_usage_unless_it_is_asked_for(connect):
    assert {chunk.usage for chunk in chat_stream(connect)} == {None}


def test_the_newest_script_that_matches_answers(stand_in, connect):
    chat = connect("chat")
    with (
        stand_in.script(lambda request: request.text.upper()),
        stand_in.script(["blå"], when="färg") as colour,
    ):
        assert [chat.ask([chat.user(text)]).text for text in ("hello", "en färg")] == ["HELLO", "blå"]
    assert [request.text for request in colour.requests] == ["en färg"]


def test_a_script_fails_its_test_when_a_request_was_refused(stand_in, connect):
    chat = connect("chat")
    with (
        pytest.raises(AssertionError, match="no_reply"),
        stand_in.script([]),
        pytest.raises(Exception, match="400"),
    ):
        chat.ask([chat.user("go")])


def test_without_a_script_it_calls_a_tool_and_then_answers(client):
    history = [client.user("go")]
    answer = client.ask(history)
    assert answer.calls == [Call("add", {"a": 3}, ANY)]
    assert client.ask([*history, *answer.messages, client.result(answer.calls[0], "3")]).text


class Tree(BaseModel):
    kind: Literal["oak", "elm"]
    planted: date
    height: float = Field(gt=5)
    share: float = Field(ge=0, le=0.5)
    name: str = Field(min_length=9)
    place: tuple[int, bool]
    parent: "Tree | None"
    children: list["Tree"]


def test_made_up_values_fit_their_schema():
    assert Tree.model_validate(example(Tree.model_json_schema())).children


def test_output_is_given_in_the_way_that_the_request_asks(stand_in, connect):
    chat = connect("chat")
    as_json = {"type": "json_schema", "json_schema": {"name": "Tree", "schema": Tree.model_json_schema()}}
    Tree.model_validate_json(chat.ask([chat.user("go")], tools=[], response_format=as_json).text)
    with stand_in.script(lambda _: Output({"a": 7})):
        assert chat.ask([chat.user("go")], response_format=as_json).text == '{"a": 7}'
        assert chat.ask([chat.user("go")], tool_choice="required").calls == [Call("add", {"a": 7}, ANY)]


async def test_as_a_process_it_holds_many_streams_open():
    body = json.dumps({"model": "any", "stream": True, "messages": [{"role": "user", "content": "wait"}]})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {API_KEY}\r\n"
    request = f"{head}connection: close\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()

    async def open_stream(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request)
        await reader.readuntil(b"This ")
        return reader, writer

    command = [sys.executable, "-m", "tests.providers", "--chunks", "7", "--hold", "wait"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = httpx.URL(process.stdout.readline().strip())
            streams = await asyncio.gather(*(open_stream(url.port) for _ in range(500)))
            assert httpx.post(url.join("/release")).json() == 500
            for reader, writer in streams:
                assert (await reader.read()).count(b'"content"') == 6
                writer.close()
        finally:
            process.kill()
