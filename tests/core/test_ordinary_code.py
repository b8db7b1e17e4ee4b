"""Code that works outside a worker works inside one, and its mistakes fail only its own run."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import AGENTS, Api


@pytest.fixture(scope="module")
def server(serve_agents):
    return serve_agents(f"{AGENTS}/ordinary.py:agent")


@pytest.fixture
def start(api, session, tmp_path):
    """The timeout turns a hang into a failed test."""
    return lambda name: api.start(session, f"{name} {tmp_path}", limits={"timeout": {"seconds": 30}})


def test_subclasses_of_str_and_float_are_taken_as_their_values(api, session, start):
    stream = start("subclasses")
    assert (stream.finish().status, stream.text) == (pb.RUN_STATUS_COMPLETED, "ab")
    assert api.state(session) == {"key": ["c", 0.5]}
    assert (stream.of("artifact_saved")[0].name, stream.of("tool_result")[0].result_json) == ("file", "1.5")


@pytest.mark.parametrize("name", ["says_bytes", "records_text"])
def test_a_value_of_the_wrong_type_fails_the_run_and_not_its_worker(start, name):
    assert start(name).finish().failure.message == "The agent raised TypeError"


@pytest.mark.parametrize(
    ("name", "event"),
    [("speaks_then_keeps_the_gil", "text_delta"), ("calls_then_keeps_the_gil", "tool_result")],
)
def test_a_threads_first_token_or_result_does_not_wait_for_a_call_that_keeps_the_gil(
    api, session, start, name, event
):
    stream = start(name)
    stream.until(event)
    assert api.Cancel(session_id=session).run.stop.cause == pb.STOP_CAUSE_REQUESTED
    assert all(result.outcome == pb.TOOL_OUTCOME_SUCCEEDED for result in stream.of("tool_result"))


def test_a_multiprocessing_pool_can_be_closed(start):
    assert start("process_pool").finish().output_json == "[1,2]"


def test_a_process_of_any_start_method_finds_the_agents_functions(start):
    stream = start("start_methods")
    assert (stream.finish().status, stream.text) == (pb.RUN_STATUS_COMPLETED, "999")


def test_a_forked_process_that_uses_its_run_ends_only_itself(server, start):
    assert start("speaks_from_a_fork").finish().output_json == "1"
    assert "A forked process cannot use its run" in server.log


def test_sources_of_one_name_stay_apart(serve_agents, tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / name).mkdir()
        (tmp_path / name / "bot.py").write_text(f"def agent(run): return {name!r}")
    monkeypatch.chdir(tmp_path / "c")
    api = Api(serve_agents("a=../a/bot.py:agent", "b=../b/bot.py:agent", "c=bot:agent").address)
    assert [api.run(name, "hi", agent=name).text for name in "abc"] == list("abc")


def test_stop_iteration_in_a_thread_fails_the_run(start):
    assert start("stop_iteration").finish().failure.code == "AGENT_ERROR"


def test_clean_up_after_a_cancel_can_use_a_thread(api, session, start, tmp_path):
    start("cleans_up").until("text_delta")
    assert api.Cancel(session_id=session).run.stop.method == pb.STOP_METHOD_COOPERATIVE
    assert (tmp_path / "released").exists()


def test_a_tool_that_the_agent_times_out_is_unknown_at_once(start):
    stream = start("gives_up_on_a_tool")
    assert stream.finish().status == pb.RUN_STATUS_INPUT_REQUIRED
    assert [result.outcome for result in stream.of("tool_result")] == [pb.TOOL_OUTCOME_UNKNOWN]


def test_a_tool_that_returns_a_coroutine_is_awaited(start):
    stream = start("decorated_tool")
    stream.finish()
    assert (stream.text, stream.of("tool_result")[0].result_json) == ("done", '"done"')


def test_a_partial_is_a_tool_with_its_functions_name(start):
    stream = start("partial_tool")
    assert (stream.finish().output_json, stream.of("tool_call")[0].name) == ("9", "square")


def test_a_thread_that_outruns_the_ledger_is_made_to_wait(server, api, session, start, tmp_path):
    stream = start("floods")
    stream.until("text_delta")
    with closing(sqlite3.connect(server.db, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        (tmp_path / "go").touch()
        time.sleep(1)
        assert not (tmp_path / "done").exists()
    assert (stream.finish().status, len(stream.of("custom"))) == (pb.RUN_STATUS_COMPLETED, 1000)


def test_threads_that_save_one_artifact_each_get_a_version(start):
    assert json.loads(start("saves_in_threads").finish().output_json) == list(range(20))


def test_threads_can_share_the_state(api, session, start):
    assert start("counts_in_threads").finish().status == pb.RUN_STATUS_COMPLETED
    assert len(api.state(session)) == 400


def test_what_a_rewound_run_changed_in_its_history_is_gone(api, session, start):
    start("trims_history").finish()
    api.Rewind(session_id=session, before_run_id=start("trims_history").finish().run_id)
    assert start("trims_history").finish().output_json == '[["found"]]'
