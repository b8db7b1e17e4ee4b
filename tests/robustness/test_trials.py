"""Short trials, and proof that each check can fail. `make soak` runs long ones."""

import json
from contextlib import closing
from copy import deepcopy
from dataclasses import replace

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import kind
from tests.robustness.checks import CHECKS, violations
from tests.robustness.cluster import Database
from tests.robustness.history import Entry, Mark
from tests.robustness.postgres import Pair
from tests.robustness.trial import Trial, damage


@pytest.fixture(scope="module")
def on_sqlite(tmp_path_factory):
    trial = Trial(tmp_path_factory.mktemp("trial"), seed=1)
    trial.run(["kill_server", "kill_worker"] * 3 + ["fill_disk"], calls_between=70)
    return trial


def test_the_promises_hold_on_sqlite_through_kills(on_sqlite):
    assert violations(on_sqlite.history) == {}
    assert damage(on_sqlite.db) == []


def test_the_promises_hold_on_three_replicas_through_faults(tmp_path):
    with closing(Pair()) as postgres:
        trial = Trial(tmp_path, seed=2, database=Database(postgres))
        of_servers = ["kill_worker", "pause_server", "kill_server", "restart_server", "freeze_server"]
        of_database = ["cut_listeners", "restart_database", "fill_disk", "fail_over"]
        assert violations(trial.run(of_servers, of_database)) == {}
        assert damage(trial.db) == []


def find(history, wanted, test=lambda value: True):
    """The first event of a kind, as its session, its index in the ledger and its content."""
    return next(
        (final, index, getattr(event, wanted))
        for final in history.finals.values()
        for index, (_, event) in enumerate(final.ledger)
        if kind(event) == wanted and test(getattr(event, wanted))
    )


def change_prompt(history, test, change):
    _, _, custom = find(history, "custom", lambda custom: test(json.loads(custom.value_json)))
    prompt = json.loads(custom.value_json)
    custom.value_json = json.dumps(prompt | change(prompt))


def long_stream(history):
    return next(call for call in history.calls if len(call.seen) > 4 and call.code == "OK")


def stop(history):
    stops = [
        call
        for call in history.answered("Cancel")
        if call.response.run.stop.method == pb.STOP_METHOD_COOPERATIVE
    ]
    return stops[0]


def a_seen_event_is_lost(history):
    call = long_stream(history)
    del history.finals[call.request.session_id].ledger[call.seen[-1].event.sequence - 1 :]


def a_seen_event_is_changed(history):
    long_stream(history).seen[1].event.time.nanos ^= 1


def a_stream_skips_an_event(history):
    del long_stream(history).seen[2]


def a_stream_ends_early(history):
    long_stream(history).seen.pop()


def a_run_ends_twice(history):
    final, index, _ = find(history, "run_ended")
    final.ledger.append(final.ledger[index])


def a_run_never_ends(history):
    final, index, _ = find(history, "run_ended")
    del final.ledger[index]


def a_run_writes_after_its_ending(history):
    final, index, _ = find(history, "text_delta")
    final.ledger.append(final.ledger[index])


def code_runs_after_its_cancel(history):
    call = stop(history)
    history.marks.append(
        Mark(call.request.session_id, call.response.run.run_id, "", "step", 0, call.end + 0.001)
    )


def code_runs_after_its_failure(history):
    _, _, run = find(history, "run_ended", lambda run: run.status == pb.RUN_STATUS_FAILED)
    history.marks.append(
        Mark(run.session_id, run.run_id, "", "step", 0, history.monotonic(run.end_time) + 0.01)
    )


def cancel_answers_early(history):
    stop(history).response.run.status = pb.RUN_STATUS_STOPPING


def a_call_hangs(history):
    stop(history).code = "DEADLINE_EXCEEDED"


def a_server_is_unavailable_for_no_reason(history):
    history.calls.append(replace(stop(history), code="UNAVAILABLE", start=0, end=1))


def an_agent_runs_in_the_server(history):
    history.servers[0][0] = history.marks[0].pid


def a_prompt_keeps_a_rewound_turn(history):
    change_prompt(history, lambda prompt: True, lambda prompt: {"asked": [*prompt["asked"], "rewound"]})


def a_prompt_keeps_rewound_state(history):
    change_prompt(
        history, lambda prompt: True, lambda prompt: {"state": prompt["state"] | {"key0": "rewound"}}
    )


def a_rewind_hides_an_effect(history):
    final, _, rewound = find(history, "rewound", lambda rewound: rewound.rewound_run_ids)
    history.marks.append(Mark(final.session.session_id, rewound.rewound_run_ids[0], "", "tool hidden", 0, 0))


def a_rewound_run_is_erased(history):
    final = next(final for final in history.finals.values() if any(run.rewound for run in final.runs))
    final.runs = [run for run in final.runs if not run.rewound]


def a_call_has_no_result(history):
    change_prompt(
        history,
        lambda prompt: prompt["results"] and not prompt["answering"],
        lambda prompt: {"results": prompt["results"][1:]},
    )


def the_next_run_fails(history):
    next(iter(history.finals.values())).probe.status = pb.RUN_STATUS_FAILED


def a_tool_runs_twice(history):
    history.marks.append(next(mark for mark in history.marks if mark.what.startswith("tool")))


def a_retry_starts_a_second_run(history):
    final, index, _ = find(history, "run_accepted")
    final.ledger.append(final.ledger[index])


def an_approval_is_used_twice(history):
    final, index, _ = find(history, "run_accepted", lambda accepted: accepted.resume)
    final.ledger.append(Entry("second", final.ledger[index].event))


def a_repeated_cancel_gets_another_answer(history):
    history.calls.append(deepcopy(stop(history)))
    history.calls[-1].response.stopped ^= True


def a_run_starts_beside_another(history):
    final, index, _ = find(history, "run_started")
    final.ledger.insert(index, Entry("second", final.ledger[index].event))


def the_code_of_two_runs_overlaps(history):
    run = stop(history).response.run
    last = max(mark.time for mark in history.marks)
    history.marks.append(Mark(run.session_id, run.run_id, "", "step", 0, last + 1))


def two_attempts_overlap(history):
    first = history.marks[0]
    history.marks += (first._replace(attempt="other", time=first.time + shift) for shift in (-1, 1))


def an_attempt_acts_after_its_run_has_gone_on(history):
    final, index, _ = find(history, "run_started")
    run_id, started = final.ledger[index]
    final.ledger.append(Entry(run_id, pb.Event(time=started.time, run_continued={})))
    moment, session_id = history.monotonic(started.time), final.session.session_id
    history.marks = [Mark(session_id, run_id, "first", "step", 0, moment + shift) for shift in (-1, 1)]


PLANTED = {
    "seen_means_stored": [
        a_seen_event_is_lost,
        a_seen_event_is_changed,
        a_stream_skips_an_event,
        a_stream_ends_early,
    ],
    "one_ending": [a_run_ends_twice, a_run_never_ends, a_run_writes_after_its_ending],
    "cancel_means_stopped": [code_runs_after_its_cancel, code_runs_after_its_failure, cancel_answers_early],
    "control_plane_always_answers": [
        a_call_hangs,
        a_server_is_unavailable_for_no_reason,
        an_agent_runs_in_the_server,
    ],
    "rewind_is_exact": [
        a_prompt_keeps_a_rewound_turn,
        a_prompt_keeps_rewound_state,
        a_rewind_hides_an_effect,
        a_rewound_run_is_erased,
    ],
    "history_is_always_valid": [a_call_has_no_result, the_next_run_fails],
    "retries_are_safe": [
        a_tool_runs_twice,
        a_retry_starts_a_second_run,
        an_approval_is_used_twice,
        a_repeated_cancel_gets_another_answer,
    ],
    "one_active_run": [a_run_starts_beside_another, the_code_of_two_runs_overlaps],
    "a_run_acts_in_one_place": [two_attempts_overlap, an_attempt_acts_after_its_run_has_gone_on],
}


@pytest.mark.parametrize(
    ("check", "plant"), [(check, plant) for check in CHECKS for plant in PLANTED[check.__name__]]
)
def test_a_planted_fault_is_caught(on_sqlite, check, plant):
    history = deepcopy(on_sqlite.history)
    assert not any(check(history))
    plant(history)
    assert any(check(history))
