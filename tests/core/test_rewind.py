"""Rewinding and restoring."""

from runcontrol.v1 import ledger_pb2 as pb
from tests.agents.scripted import script
from tests.core.conftest import custom, hanging, prompt, texts
from tests.harness import new_id, refused


def test_the_prompt_is_that_of_a_session_in_which_the_runs_never_happened(api, session):
    twin, kept = new_id(), script(["say", "kept"], ["tool", "t", 1], ["set", "n", 1], ["save", "f", "one"])
    for session_id in session, twin:
        api.CreateSession(
            session_id=session_id, agent="agent", state_json='{"plan": "free", "nothing": null}'
        )
        api.run(session_id, kept)
    steps = (
        ["set", "plan", "pro"],
        ["set", "new", None],
        ["remove", "nothing"],
        ["delete", "f"],
        ["tool", "t", 2],
    )
    undone = api.run(session, script(*steps))
    stopped = hanging(api, session, ["say", "partial"], ["save", "g", "two"])
    response = api.Rewind(session_id=session, before_run_id=undone.run_id)
    assert response.stopped_run.run_id == stopped.run_id
    assert response.rewound.rewound_run_ids == [undone.run_id, stopped.run_id]
    assert [blob.name for blob in response.session.artifacts] == ["f"]
    assert prompt(api, session) == prompt(api, twin)
    assert api.state(session) == {"plan": "free", "nothing": None, "n": 1}


def test_rewound_runs_stay_readable_and_can_be_restored(api, session):
    first = api.run(session, script(["set", "a", 1], ["save", "f", "one"]))
    api.run(session, script(["set", "a", 2], ["save", "f", "two"], ["say", "second"]))
    before = prompt(api, session), api.session(session).artifacts
    rewound = api.Rewind(session_id=session, before_run_id=first.run_id).rewound
    branch = api.run(session, script(["set", "b", 1]))
    assert api.messages(session, run_id=rewound.previous_head_run_id)[-1].text == "second"
    back = api.Rewind(session_id=session, to_run_id=rewound.previous_head_run_id)
    assert (back.rewound.restored_run_ids, back.rewound.rewound_run_ids) == (
        rewound.rewound_run_ids,
        [branch.run_id],
    )
    assert (prompt(api, session), back.session.artifacts) == before
    assert custom(api.run(session, script(["load", "f"], ["load", "f", 0])), "loaded") == ["two", "one"]


def test_a_retried_rewind_keeps_a_newer_turn(api, session):
    first = api.run(session, "one")
    second = api.run(session, "two")
    answer = api.Rewind(session_id=session, to_run_id=first.run_id, request_id="once")
    api.run(session, "three")
    assert api.Rewind(session_id=session, to_run_id=first.run_id, request_id="once") == answer
    assert not api.Rewind(session_id=session, before_run_id=second.run_id).rewound.rewound_run_ids
    assert texts(api, session)[::2] == ["one", "three"]


def test_a_cancelled_tools_artifact_is_gone(api, session):
    stream = api.start(session, script(["tool", "t", 1, ["save", "draft", "x"], ["hang"]]))
    stream.until("artifact_saved")
    assert not api.Cancel(session_id=session, rewind=True).session.artifacts
    assert custom(api.run(session, script(["load", "draft"])), "loaded") == [None]


def test_shared_state_goes_back_unless_another_session_wrote_it_since(api, session):
    user, other, app = new_id(), new_id(), f"app:{new_id()}"
    api.run(other, script(["set", "user:a", "old"], ["set", app, "old"]), user_id=user)
    mine = api.run(
        session,
        script(["set", "user:a", "mine"], ["set", "user:b", "mine"], ["set", app, "mine"]),
        user_id=user,
    )
    theirs = api.run(other, script(["set", "user:b", "theirs"]))
    api.Rewind(session_id=session, before_run_id=mine.run_id)
    assert api.state(session) == {"user:a": "old", "user:b": "theirs", app: "old"}
    api.Rewind(session_id=other, before_run_id=theirs.run_id)
    assert api.state(session) == {"user:a": "old", app: "old"}
    api.run(other, script(["remove", app]))


def test_a_dry_run_reports_effects_and_changes_nothing(api, session):
    first = api.run(session, script(["tool", "sent", 1]))
    live = api.start(session, script(["tool", "sending", 1, ["hang"]]))
    live.until("tool_call")
    before = api.session(session)
    effects = api.Rewind(session_id=session, before_run_id=first.run_id, dry_run=True).rewound.effects
    assert [(effect.run_id, effect.call.name, effect.outcome) for effect in effects] == [
        (first.run_id, "sent", pb.TOOL_OUTCOME_SUCCEEDED),
        (live.run_id, "sending", pb.TOOL_OUTCOME_UNKNOWN),
    ]
    assert api.session(session) == before
    assert (
        refused(api.Rewind, session_id=session, to_run_id=first.run_id, expected_head_run_id="x").reason
        == "HEAD_MOVED"
    )


def test_a_long_list_of_effects_is_cut_to_fit(api, session):
    stream = api.run(session, script(*[["tool", "x" * 12_000]] * 200))
    rewound = api.Rewind(session_id=session, before_run_id=stream.run_id).rewound
    assert rewound.truncated
    assert 0 < len(rewound.effects) < 200
