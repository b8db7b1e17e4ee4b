"""Exchanges are ordinary runs, and media passes by the ledger."""

import json
from pathlib import Path

import grpc
import httpx
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import live_pb2 as live
from runcontrol.v1 import run_control_pb2 as api_pb
from runcontrol_server.contract import limits
from tests.harness import YES, Api, answer, kind, new_id, refused
from tests.live.agents import PCM, script
from tests.live.support import Call


def said(api, session, **fields):
    return [(message.role, message.text) for message in api.messages(session, **fields)]


def test_an_exchange_is_a_run_with_its_transcripts_tools_state_and_usage(api, session):
    steps = ["say", "Three."], ["call", "add", {"a": 1, "b": 2}], ["set", "sum", 3], ["spend", 7]
    with Call(api, session, labels={"by": "phone"}) as call:
        assert api.session(session).live
        run = call.exchange(["unprompted"], ["hear", "One and"], *steps, ["hear", " two?"])
        call.hang_up()
    assert run.status == pb.RUN_STATUS_COMPLETED
    assert (run.usage.input_tokens, run.usage.tool_calls, dict(run.labels)) == (7, 1, {"by": "phone"})
    assert api.GetRun(session_id=session, run_id=run.run_id).run == run
    assert said(api, session) == [
        (pb.ROLE_USER, "One and two?"),
        (pb.ROLE_ASSISTANT, "Three."),
        (pb.ROLE_TOOL, ""),
    ]
    assert api.state(session) == {"sum": 3}
    assert not api.session(session).live

    watch = api.watch(session)
    watch.until(lambda event: event.live_changed.state == pb.LIVE_STATE_CLOSED)
    watch.call.cancel()
    assert watch.events == call.events


def test_what_was_heard_so_far_is_listed_first_while_the_exchange_is_open(api, session):
    with Call(api, session) as call:
        call.hanging(["unprompted"], ["say", "Well"], ["call", "add", {"a": 1, "b": 2}], ["hear", "Hello"])
        assert said(api, session, page_size=1)[:2] == [(pb.ROLE_USER, "Hello"), (pb.ROLE_ASSISTANT, "Well")]


def test_an_agent_that_speaks_unprompted_leaves_no_empty_message(api, session):
    with Call(api, session) as call:
        call.exchange(["unprompted"], ["say", "Hello?"])
    assert said(api, session) == [(pb.ROLE_ASSISTANT, "Hello?")]


def test_a_session_moves_between_text_and_voice(api, session):
    api.run(session, "Typed")
    with Call(api, session, settings={"voice": "low"}) as call:
        call.audio(bytes(640))
        call.signal("SPEECH_ENDED")
        spoken = call.until("run_ended")
        seen = call.look()
        call.hang_up()
    assert seen["connected_with"] == ["Typed", "Read []"]
    assert seen["history"] == ["Typed", "Read []", "640 bytes", "Noted."]
    assert seen["settings"] == {"voice": "low"}
    assert api.run(session, "Again").text == f"Read {seen['history']}"

    api.run(session, replace_run_id=spoken.run_id)
    assert [text for _, text in said(api, session)][2:] == ["640 bytes", "Read ['Typed', 'Read []']"]


def test_a_fork_in_mid_call_has_the_exchanges_and_no_call(api, session):
    with Call(api, session) as call:
        call.exchange(["unprompted"], ["hear", "Hello"], ["set", "n", 1])
        fork = api.ForkSession(session_id=session).session
        assert not fork.live
        with Call(api, fork.session_id) as other:
            seen = other.look()
    assert (seen["history"], seen["state"]) == (["Hello"], {"n": 1})


def test_messages_that_come_at_once_are_answered_in_order(api, session):
    with Call(api, session) as call:
        for number in range(30):
            call.send(text=script(["unprompted"], ["say", str(number)]))
        call.done_sending()
        call.finish()
    assert [text for _, text in said(api, session)] == [str(number) for number in range(30)]
    assert call.events[-1].live_changed.state == pb.LIVE_STATE_CLOSED


def test_an_exchange_waits_for_a_tool_that_it_has_only_just_begun(api, session, path):
    with Call(api, session) as call:
        call.send(text=script(["begin", "wait_for_file", {"path": path}]))
        call.until("tool_call")
        Path(path).touch()
        assert call.until("tool_result").outcome == pb.TOOL_OUTCOME_SUCCEEDED
        assert call.until("run_ended").status == pb.RUN_STATUS_COMPLETED
        assert not call.look()["reconnected"]


def test_data_is_an_exchanges_input(api, session):
    with Call(api, session) as call:
        call.send(data_json='{"a":1}')
        assert call.until("run_ended").output_json == '{"a":1}'


def test_media_passes_in_order_and_is_not_stored(server, api, session):
    frames = [new_id().encode() * 50 for _ in range(20)]
    with Call(api, session) as call:
        for frame in frames:
            call.audio(frame)
        call.send(image=live.Media(data=b"picture", media_type="image/png"))
        call.signal("SPEECH_ENDED")
        call.until("run_ended")
    assert [media.data for media in call.media] == [*frames, b"picture"]
    assert [media.media_type for media in call.media[-2:]] == [PCM, "image/png"]
    stored = b"".join(file.read_bytes() for file in Path(server.db).parent.glob("ledger.db*"))
    assert b"Noted." in stored
    assert not any(frame[:12] in stored for frame in frames)


def test_a_slow_reader_loses_old_media_and_no_event(server, api, session):
    slow = Api(server.address)
    slow.channel = grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)])
    slow.stub = type(slow.stub)(slow.channel)
    with Call(slow, session) as call:
        call.send(text=script(["play", 400, 100_000, PCM], ["say", "Done."]))
        watch = api.watch(session)
        watch.until("run_ended")
        watch.call.cancel()
        call.until("run_ended")
    numbers = [int.from_bytes(media.data[:4]) for media in call.media]
    assert numbers == sorted(numbers)
    assert numbers[-1] == 399
    assert len(numbers) < 200
    assert len(numbers) + sum(response.dropped_frames for response in call.responses) == 400
    assert call.events == watch.events


def test_a_barge_in_ends_the_answer_as_incomplete_and_keeps_the_connection(api, session):
    with Call(api, session) as call:
        pid = call.hanging(["unprompted"], ["say", "Once upon"])
        call.signal("SPEECH_STARTED")
        run = call.until("run_ended")
        seen = call.look()
    assert (run.status, run.stop.cause) == (pb.RUN_STATUS_CANCELLED, pb.STOP_CAUSE_SUPERSEDED)
    assert [(message.text, message.incomplete) for message in api.messages(session)] == [("Once upon", True)]
    assert call.was_cleared
    assert (seen["pid"], seen["reconnected"]) == (pid, False)


def test_an_approval_is_answered_by_start_run_in_mid_call(api, session):
    with Call(api, session) as call:
        asked = call.exchange(["ask"])
        assert asked.status == pb.RUN_STATUS_INPUT_REQUIRED
        resumed = api.run(session, resume=[answer(asked.interrupts[0], YES)])
        assert call.until("run_ended") == resumed.run
        assert call.look()["connected_with"][-1] == resumed.text


def test_a_new_exchange_declines_an_open_approval(api, session):
    with Call(api, session) as call:
        call.exchange(["ask"])
        call.exchange(["say", "Never mind."])
    assert "interrupts_declined" in map(kind, call.events)
    results = [
        message.tool_result.outcome for message in api.messages(session) if message.role == pb.ROLE_TOOL
    ]
    assert results == [pb.TOOL_OUTCOME_NOT_RUN]


def test_list_agents_says_who_can_go_live_and_others_are_refused_by_name(api, session):
    assert {agent.name: agent.can_go_live for agent in api.ListAgents().agents} == {
        "agent": True,
        "mute": False,
        "clerk": True,
        "parrot": True,
    }
    call = Call(api, session, agent="mute")
    assert call.refusal().reason == "CANNOT_GO_LIVE"
    assert "'mute'" in call.error.details()
    assert refused(api.GetSession, session_id=session).reason == "SESSION_NOT_FOUND"
    assert Call(api, session, agent="nobody").refusal().reason == "AGENT_NOT_FOUND"


@pytest.mark.parametrize("on_busy", ["ON_BUSY_REJECT", "ON_BUSY_ENQUEUE", "ON_BUSY_CANCEL"])
def test_an_open_call_refuses_a_text_run_and_a_second_call(api, session, on_busy):
    with Call(api, session) as call:
        assert refused(api.start, session, "Hello", on_busy=on_busy).reason == "SESSION_BUSY"
        assert Call(api, session).refusal().reason == "SESSION_BUSY"
        assert not call.look()["reconnected"]


@pytest.mark.parametrize(
    ("frame", "field"),
    [
        ({}, "frame"),
        ({"text": " "}, "frame.text"),
        ({"text": "x" * (limits.LIVE_FRAME + 1)}, "frame.text"),
        ({"data_json": "{"}, "frame.data_json"),
        ({"data_json": ""}, "frame.data_json"),
        ({"signal": 99}, "frame.signal"),
        ({"audio": {"data": b"x"}}, "frame.audio.media_type"),
        ({"image": {"data": b"x", "media_type": PCM}}, "frame.image.media_type"),
        ({"audio": {"data": bytes(limits.LIVE_FRAME + 1), "media_type": PCM}}, "frame.audio.data"),
    ],
)
def test_a_bad_frame_ends_the_call_by_name(api, session, frame, field):
    with Call(api, session) as call:
        call.send(**frame)
        assert call.refusal().metadata["field"] == field
    assert not api.session(session).live


def test_the_first_request_must_open_the_call(api, session):
    first = api_pb.LiveRunRequest(frame=live.LiveFrame(text="Hello"))
    assert refused(lambda: list(api.stub.LiveRun(iter([first])))).metadata["field"] == "open"
    assert (
        Call(api, session, limits={"max_cost_usd": -1}).refusal().metadata["field"]
        == "open.limits.max_cost_usd"
    )


def test_a_flood_of_media_is_refused(api, session):
    with Call(api, session, settings={"at_once": "deaf"}) as call:
        for _ in range(150):
            call.audio(bytes(limits.LIVE_FRAME))
        assert call.refusal().reason == "FRAMES_LIMITED"


def test_messages_that_the_agent_does_not_take_are_bounded(api, session):
    with Call(api, session, settings={"at_once": "deaf"}) as call:
        for _ in range(limits.LIVE_WAITING_FRAMES + 1):
            call.send(text="Hello")
        assert call.refusal().reason == "QUEUE_FULL"


def test_connect_refuses_the_rpc_by_name(server):
    url = f"{server.http}/runcontrol.v1.RunControl/LiveRun"
    body = json.dumps({"open": {"agent": "agent"}}).encode()
    envelope = b"\0" + len(body).to_bytes(4) + body
    response = httpx.post(url, content=envelope, headers={"content-type": "application/connect+json"})
    error = json.loads(response.content[5:])["error"]
    assert error["code"] == "unimplemented"
    assert "LiveRun" in error["message"]
    plain = httpx.post(url, json={})
    assert (plain.status_code, "gRPC" in plain.text) == (501, True)
