"""The Live API's stand-in, as the real client sees it."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from tests.providers import Result, Say, User
from tests.providers.live import LiveStandIn, Media, Signal, Turns
from tests.providers.live_reading import LIVE_MODEL

AUDIO = {"data": b"\xfb\xff" * 320, "mime_type": "audio/pcm;rate=16000"}
MANUAL = {"realtime_input_config": {"automatic_activity_detection": {"disabled": True}}}


@pytest.fixture(scope="module")
def live():
    with LiveStandIn() as stand_in, pytest.MonkeyPatch.context() as patch:
        for name, value in stand_in.env().items():
            patch.setenv(name, value)
        yield stand_in


@asynccontextmanager
async def connect(model=LIVE_MODEL, api_key=None, **config):
    from google import genai

    config = {"response_modalities": ["AUDIO"], **config}
    async with genai.Client(api_key=api_key).aio.live.connect(model=model, config=config) as session:
        yield session


async def test_the_real_client_reads_all_that_the_stand_in_says(live):
    options = {"input_audio_transcription": {}, "output_audio_transcription": {}, "session_resumption": {}}
    async with connect(tools=[{"function_declarations": [{"name": "add"}]}], **options, **MANUAL) as session:
        model = live.accept()
        history = [{"role": role, "parts": [{"text": role}]} for role in ("user", "model")]
        await session.send_client_content(turns=history, turn_complete=False)
        await session.send_realtime_input(activity_start={})
        await session.send_realtime_input(audio=AUDIO)
        await session.send_realtime_input(activity_end={})
        model.hear("Add.")
        call_id = model.call("add", a=1)
        await session.send_tool_response(
            function_responses={"id": call_id, "name": "add", "response": {"x": 2}}
        )
        assert [await asyncio.to_thread(model.next) for _ in range(5)] == [
            Turns([User("user"), Say("model")], complete=False),
            Signal("activityStart"),
            Media(AUDIO["mime_type"], AUDIO["data"]),
            Signal("activityEnd"),
            Result(call_id, {"x": 2}),
        ]
        model.speak("Two.", b"\xfb\xff")
        handle = model.offer_handle()
        model.go_away()
        model.interrupt(call_id)
        heard, call, audio, said, offer, leaving, cut, cancelled, end = [m async for m in session.receive()]
    assert heard.server_content.input_transcription.text == "Add."
    assert call.tool_call.function_calls[0].args == {"a": 1}
    assert (audio.data, said.server_content.output_transcription.text) == (b"\xfb\xff", "Two.")
    assert (offer.session_resumption_update.new_handle, leaving.go_away.time_left) == (handle, "50s")
    assert cut.server_content.interrupted
    assert cancelled.tool_call_cancellation.ids == [call_id]
    assert end.usage_metadata.response_token_count == 5
    assert model.closed.wait(30)
    async with connect(session_resumption={"handle": handle}):
        assert live.accept().reader.calls == {call_id}


REFUSED = {
    "wrong_key": ({"api_key": "wrong"}, None),
    "unknown_model": ({"model": "gemini-3.8-flash"}, None),
    "unknown_handle": ({"session_resumption": {"handle": "old"}}, None),
    "modalities": ({"response_modalities": ["AUDIO", "TEXT"]}, None),
    "activity": ({}, lambda session: session.send_realtime_input(activity_start={})),
    "media_chunks": ({}, lambda session: session.send_realtime_input(media=AUDIO)),
    "media_type": ({}, lambda session: session.send_realtime_input(audio=AUDIO | {"mime_type": "audio/mp3"})),
    "audio_in_content": (
        {},
        lambda session: session.send_client_content(
            turns={"role": "user", "parts": [{"inline_data": AUDIO}]}
        ),
    ),
    "result_without_call": (
        {},
        lambda session: session.send_tool_response(
            function_responses={"id": "x", "name": "f", "response": {}}
        ),
    ),
}


@pytest.mark.parametrize("rule", REFUSED)
async def test_a_broken_rule_closes_the_connection(live, rule):
    from google.genai.errors import APIError

    options, act = REFUSED[rule]

    async def break_it():
        async with connect(**options) as session:
            await act(session)
            await anext(session.receive())

    with pytest.raises(APIError) as caught:
        await break_it()
    assert (live.refusals[-1].rule, live.refusals[-1].status) == (rule, caught.value.code)
    live.unaccepted()
