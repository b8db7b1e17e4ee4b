"""Starting, streaming, joining and watching runs."""

import json

import grpc
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as rpc
from tests.agents.scripted import script
from tests.core.conftest import custom, hanging, prompt, texts
from tests.harness import kind, new_id, refused


def test_a_run_streams_from_accepted_to_ended_without_gaps(api, session):
    stream = api.run(
        session, script(["think", "hm"], ["say", "a", 2], ["tool", "t", 7], ["output", {"n": 1}])
    )
    assert [kind(event) for event in stream.events] == [
        *["run_accepted", "run_started", "text_delta", "message_ended", "text_delta", "text_delta"],
        *["message_ended", "tool_call", "tool_result", "run_ended"],
    ]
    assert [event.sequence for event in stream.events] == list(range(1, 11))
    assert [delta.author for delta in stream.of("text_delta")] == ["agent", "agent", ""]
    assert (stream.run.status, stream.run.output_json) == (pb.RUN_STATUS_COMPLETED, '{"n":1}')
    assert api.GetRun(session_id=session, run_id=stream.run_id).run == stream.run
    roles = [message.role for message in api.messages(session)]
    assert roles == [pb.ROLE_USER, pb.ROLE_REASONING, pb.ROLE_ASSISTANT, pb.ROLE_TOOL]


def test_ids_are_generated_when_left_out(api):
    first = next(api.stub.StartRun(rpc.StartRunRequest(agent="agent", input={"text": "hi"})))
    assert api.watch(first.session_id, first.run_id).until("run_accepted").run_accepted.text == "hi"


def test_execute_run_gives_what_the_agent_added(api, session):
    response = api.ExecuteRun(start={"session_id": session, "agent": "agent", "input": {"text": "hi"}})
    assert response.run.status == pb.RUN_STATUS_COMPLETED
    assert [message.text for message in response.messages] == ["echo: hi"]


def test_a_final_text_replaces_the_deltas(api, session):
    api.run(session, script(["say", "rude"], ["end_message", "polite"]))
    assert texts(api, session)[1:] == ["polite"]


def test_a_failure_hides_the_exceptions_text_and_closes_what_was_open(api, session):
    run = api.run(
        session,
        script(
            ["say", "so far"], ["together", ["tool", "t", 1, ["hang"]], ["play", ["sleep", 0.2], ["fail"]]]
        ),
    ).run
    assert (run.status, run.failure.code) == (pb.RUN_STATUS_FAILED, "AGENT_ERROR")
    assert run.failure.message == "The agent raised ValueError"
    assert prompt(api, session)["history"][-1][3][0] == "unknown"
    assert api.run(session, script(["fail", True])).run.failure.message == "the cause"


def test_an_agent_can_end_its_run_early(api, session):
    stream = api.run(session, script(["say", "a"], ["together", ["finish"], ["hang"]], ["say", "b"]))
    assert (stream.run.status, stream.text) == (pb.RUN_STATUS_COMPLETED, "a")


def test_a_retry_joins_the_live_run_and_its_tool_runs_once(api, session, tmp_path):
    text = script(["tool", "t", 1, ["note", f"{tmp_path}/ran"], ["wait_for", f"{tmp_path}/go"]])
    first = api.start(session, text, run_id="same")
    first.until("tool_call")
    second = api.start(session, text, run_id="same")
    second.until("tool_call")
    (tmp_path / "go").touch()
    assert first.finish() == second.finish()
    assert first.events == second.events == api.run(session, text, run_id="same").events
    assert (tmp_path / "ran").read_text() == "done\n"
    assert refused(api.start, session, "something else", run_id="same").reason == "RUN_ID_REUSED"


def test_a_finished_run_replays_from_every_cursor(api, session):
    api.run(session, "earlier")
    stream = api.run(session, script(["say", "a", 5], ["tool", "t"]))
    api.run(session, "later")
    for after in range(stream.events[-1].sequence + 3):
        watch = api.watch(session, stream.run_id, after)
        assert [event for response in watch.call for event in response.events] == [
            event for event in stream.events if event.sequence > after
        ]


def test_a_session_is_watched_across_runs_and_rewinds(api, session):
    first = api.run(session, "one")
    watch = api.watch(session)
    api.Rewind(session_id=session, before_run_id=first.run_id)
    second = api.run(session, "two")
    watch.until(lambda event: event.run_ended.run_id == second.run_id)
    assert [event.sequence for event in watch.events] == list(range(1, second.events[-1].sequence + 1))
    assert len(watch.of("rewound")) == 1
    api.DeleteSession(session_id=session)
    assert refused(lambda: watch).reason == "SESSION_NOT_FOUND"


def test_a_cursor_from_the_future_is_refused(api, session):
    api.run(session, "one")
    assert refused(api.watch, session, after=999).metadata["field"] == "after_sequence"


def test_rejoining_a_run_of_a_deleted_session_does_not_run_it_again(api, session):
    stream = api.run(session, "one")
    api.DeleteSession(session_id=session)
    assert (
        refused(api.start, session, "one", run_id=stream.run_id, after_sequence=2).reason == "RUN_NOT_FOUND"
    )


def test_a_quiet_stream_has_heartbeats(api, session):
    stream = hanging(api, session)
    beat = next(stream.call)
    assert (beat.run_id, list(beat.events)) == (stream.run_id, [])


def test_a_busy_session_refuses_another_run_and_changes_nothing(api, session):
    stream = hanging(api, session)
    before = api.session(session)
    assert refused(api.start, session, "second").reason == "SESSION_BUSY"
    assert (
        refused(api.start, session, "x", on_busy="ON_BUSY_CANCEL", expected_head_run_id="").reason
        == "HEAD_MOVED"
    )
    assert refused(api.start, session, "x", agent="other").reason == "AGENT_MISMATCH"
    assert refused(api.start, session, "x", replace_run_id="none").reason == "RUN_NOT_FOUND"
    assert api.session(session) == before
    assert before.active_run_id == stream.run_id


def test_a_refused_first_run_makes_no_session(api, session):
    assert refused(api.start, session, "x", agent="nobody").reason == "AGENT_NOT_FOUND"
    assert refused(api.start, session, "x", expected_head_run_id="r").reason == "HEAD_MOVED"
    assert refused(api.Cancel, session_id=session).reason == "SESSION_NOT_FOUND"
    assert refused(api.session, session).reason == "SESSION_NOT_FOUND"


def test_of_racing_starts_exactly_one_is_accepted(api, session):
    streams = [api.start(session, script(["hang"])) for _ in range(20)]
    accepted = 0
    for stream in streams:
        try:
            accepted += bool(stream.until("run_started"))
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.ABORTED
    assert accepted == 1


@pytest.mark.parametrize(("on_busy", "kept"), [("ON_BUSY_CANCEL", ["partial"]), ("ON_BUSY_REWIND", [])])
def test_a_new_run_can_supersede_the_active_one(api, session, on_busy, kept):
    old = hanging(api, session, ["say", "partial"])
    new = api.run(session, script(["prompt"]), on_busy=on_busy)
    assert old.finish().stop.cause == pb.STOP_CAUSE_SUPERSEDED
    assert [item[1] for item in custom(new, "prompt")[0]["history"] if item[0] == "assistant"] == kept


@pytest.mark.parametrize("active", [False, True])
def test_an_edit_replaces_its_run_and_all_after_it(api, session, active):
    api.run(session, "one")
    two = api.run(session, "two")
    later = hanging(api, session) if active else api.run(session, "three")
    api.run(session, "two, edited", replace_run_id=two.run_id)
    assert texts(api, session) == ["one", "echo: one", "two, edited", "echo: two, edited"]
    assert api.GetRun(session_id=session, run_id=later.run_id).run.rewound
    assert refused(api.start, session, "again", replace_run_id=two.run_id).reason == "RUN_ALREADY_REWOUND"


def test_a_regenerated_run_gets_the_same_input_and_files(api, session):
    files = [pb.File(name="a.txt", data=b"abc")]
    first = api.run(session, script(["files"], ["prompt"]), files=files, state_json='{"a": 1}')
    again = api.run(session, replace_run_id=first.run_id)
    assert again.of("custom") == first.of("custom")
    assert custom(again, "files") == [[["a.txt", 3]]]
    assert [run.run_id for run in api.ListRuns(session_id=session).runs] == [again.run_id]


def test_state_keeps_numbers_as_they_were_written(api, session):
    text = '{"big":123456789012345678901234567890,"exact":1.10,"null":null,"whole":1}'
    api.CreateSession(session_id=session, agent="agent", state_json=text)
    api.run(session, script(["prompt"]))
    assert api.session(session).state_json == text
    assert refused(api.CreateSession, session_id=session, agent="agent").reason == "SESSION_EXISTS"


def test_a_change_inside_a_list_is_stored(api, session):
    api.run(session, script(["append", "items", 2]), state_json='{"items": [1]}')
    assert api.state(session) == {"items": [1, 2]}


def test_odd_text_survives(api, session):
    odd = "nul \0, quote ', emoji \U0001f600"
    api.run(
        session, script(["set", odd, odd], ["say", "half \ud83d"], ["save", odd, odd]), labels={"a'": '"%'}
    )
    assert api.state(session) == {odd: odd}
    assert texts(api, session)[1] == "half ?"
    assert api.blob(session, api.session(session).artifacts[0].blob_id) == odd.encode()


def test_sessions_without_a_user_share_no_user_state(api, session):
    api.run(session, script(["set", "user:name", "first"]))
    assert "user:name" not in prompt(api, new_id())["state"]


def test_lists_are_filtered_and_paged(api):
    user, label = new_id(), new_id()
    streams = [
        api.run(
            new_id(),
            script(["fail"]) if index == 2 else "hi",
            user_id=user,
            labels={"job": label, "n": str(index % 2)},
        )
        for index in range(5)
    ]

    def listed(**filters):
        found, token = [], ""
        while True:
            page = api.ListRuns(page_size=2, page_token=token, **filters)
            found += [[stream.run_id for stream in streams].index(run.run_id) for run in page.runs]
            if not (token := page.next_page_token):
                return found

    assert listed(user_id=user) == listed(labels={"job": label}) == [4, 3, 2, 1, 0]
    assert listed(labels={"job": label, "n": "1"}) == [3, 1]
    assert listed(user_id=user, status="RUN_STATUS_FAILED") == [2]
    assert listed(user_id=user, agent="other") == []
    api.run(streams[1].session_id, "again")
    page = api.ListSessions(user_id=user, page_size=2)
    assert [session.session_id for session in page.sessions] == [streams[1].session_id, streams[4].session_id]
    assert len(api.ListSessions(user_id=user, page_token=page.next_page_token).sessions) == 3


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_of_messages_show_one_moment(api, session, newest_first):
    runs = [api.run(session, script(["say", f"a{index}"], ["tool", "t"])) for index in range(3)]
    live = hanging(api, session, ["tool", "t"], ["say", "so far"])
    expected = api.messages(session)
    assert (expected[-1].text, expected[-1].incomplete) == ("so far", False)
    page = api.ListMessages(session_id=session, page_size=2, newest_first=newest_first)
    api.run(session, "meanwhile", replace_run_id=runs[1].run_id)
    found = list(page.messages)
    while page.next_page_token:
        page = api.ListMessages(
            session_id=session, page_size=2, newest_first=newest_first, page_token=page.next_page_token
        )
        found += page.messages
        assert page.last_sequence == live.events[-1].sequence
    assert found == (expected[::-1] if newest_first else expected)
    assert api.messages(session, run_id=runs[2].run_id, page_size=1) == expected[6:9]


def test_deleting_a_session_stops_its_runs_and_erases_it(api, session):
    user = new_id()
    steps = ["save", "own", "x"], ["set", "user:kept", 1], ["save", "user:file", "shared"], ["set", "gone", 1]
    stream = hanging(api, session, *steps, user_id=user)
    blob_id = stream.of("artifact_saved")[0].blob_id
    api.DeleteSession(session_id=session)
    assert stream.finish().status == pb.RUN_STATUS_CANCELLED
    assert refused(api.DeleteSession, session_id=session).reason == "SESSION_NOT_FOUND"
    again = api.run(session, script(["prompt"], ["load", "user:file"]), user_id=user)
    assert custom(again, "prompt") == [{"history": [], "state": {"user:kept": 1}, "artifacts": ["user:file"]}]
    assert custom(again, "loaded") == ["shared"]
    assert refused(api.blob, session, blob_id).reason == "BLOB_NOT_FOUND"


def test_a_fork_goes_on_alone_and_outlives_its_source(api, session):
    api.CreateSession(session_id=session, agent="agent", state_json='{"plan": "free"}')
    first = api.run(session, script(["set", "plan", "pro"], ["save", "f", "one"], ["tool", "t", 1]))
    expected = prompt(api, session)
    live = hanging(api, session, ["set", "plan", "team"], ["save", "f", "two"])
    assert refused(api.ForkSession, session_id=session, at_run_id=live.run_id).reason == "RUN_NOT_ENDED"
    fork = api.ForkSession(session_id=session).session
    assert (fork.head_run_id, [blob.name for blob in fork.artifacts]) == (first.run_id, ["f"])
    assert refused(api.ForkSession, session_id=session, new_session_id=session).reason == "SESSION_EXISTS"
    spare = api.ForkSession(session_id=fork.session_id).session
    api.DeleteSession(session_id=session)
    api.DeleteSession(session_id=spare.session_id)
    assert prompt(api, fork.session_id) == expected
    assert api.blob(fork.session_id, fork.artifacts[0].blob_id) == b"one"
    replay = api.watch(fork.session_id, first.run_id)
    assert replay.finish().session_id == fork.session_id
    assert replay.events[:-1] == first.events[:-1]
    assert len(api.Rewind(session_id=fork.session_id, before_run_id=first.run_id).rewound.effects) == 1
    assert json.loads(api.session(fork.session_id).state_json) == {"plan": "free"}


def test_a_forks_events_have_no_gap_where_a_rewound_run_was(api, session):
    api.run(session, "kept")
    api.run(session, script(["say", "a", 3, 0.01]), replace_run_id=api.run(session, "undone").run_id)
    fork = api.ForkSession(session_id=session).session
    replay = api.watch(fork.session_id)
    replay.until(lambda event: event.run_ended.run_id == fork.head_run_id)
    assert [event.sequence for event in replay.events] == list(range(1, fork.last_sequence + 1))
    assert replay.text == "echo: keptaaa"
