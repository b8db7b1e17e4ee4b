"""`--isolation shared`: runs share workers, tasks are cancelled, and nothing is forced."""

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.acts import UNRULY, acts, first_act, gone, has_stopped, method_of, misbehave, still_acts
from tests.agents.scripted import script
from tests.core.conftest import SCRIPTED, texts
from tests.harness import eventually, kind, new_id
from tests.workers.conftest import waiting_run, worker_of_next_run


@pytest.fixture(scope="module")
def server(serve_agents):
    return serve_agents(SCRIPTED, UNRULY, "--isolation", "shared")


def beside_a_bystander(api, session, name, folder):
    bystander = waiting_run(api, folder / "go")
    stream = misbehave(api, session, name, folder)
    assert stream.worker == bystander.worker
    first_act(folder)
    return bystander


@pytest.mark.parametrize(("name", "takes_more_runs"), [("wait", True), ("leaked_task", False)])
def test_a_run_that_only_awaits_is_not_fenced(api, session, tmp_path, name, takes_more_runs):
    bystander = beside_a_bystander(api, session, name, tmp_path)
    assert method_of(api.Cancel(session_id=session).run) == "COOPERATIVE"
    assert has_stopped(tmp_path) and (worker_of_next_run(api) == bystander.worker) == takes_more_runs
    (tmp_path / "go").touch()
    assert bystander.finish().status == pb.RUN_STATUS_COMPLETED


@pytest.mark.parametrize(
    "name", ["thread_spin", "thread_setsid", "call_later", "swallow_all", "leaked_thread"]
)
def test_anything_else_is_fenced_and_ends_with_the_workers_last_run(api, session, tmp_path, name):
    bystander = beside_a_bystander(api, session, name, tmp_path)
    assert method_of(api.Cancel(session_id=session).run) == "FENCED"
    assert still_acts(tmp_path) and worker_of_next_run(api) != bystander.worker
    (tmp_path / "go").touch()
    assert (bystander.finish().status, bystander.text) == (pb.RUN_STATUS_COMPLETED, "unharmed")
    eventually(lambda: all(map(gone, acts(tmp_path))))


def test_a_run_that_is_alone_in_its_worker_is_killed_instead(api, session, tmp_path):
    misbehave(api, session, "spin", tmp_path)
    actor = first_act(tmp_path)
    assert (method_of(api.Cancel(session_id=session).run), gone(actor)) == ("KILLED", True)


def test_many_streams_at_once_each_get_every_token_in_order(api, tmp_path):
    """They begin together, so that the server falls behind and holds tokens back."""
    words = [f"{number} " for number in range(20)]
    count = [["say", word, 1, 0.01] for word in words]
    steps = ["wait_for", str(tmp_path / "go")], *count, ["tool", "t"], *count, ["emit", "half"], *count
    endings = [[["say_long", "!", 1], ["fail", True]], [["hang"]]] * 200
    streams = [api.start(new_id(), script(["pid"], *steps, *ending)) for ending in endings]
    for stream in streams:
        stream.until("custom")
    (tmp_path / "go").touch()
    for stream in streams[::2]:
        stream.finish()
        assert texts(api, stream.session_id)[1:] == ["".join(words), "", "".join(words * 2) + "!"]
    for stream in streams[1::2]:
        for _ in range(3):
            stream.until(lambda event: event.text_delta.text == words[-1])
    for stream in streams:
        said = [event.text_delta.text or kind(event) for event in stream.events[3:66]]
        assert said == [*words, "message_ended", "tool_call", "tool_result", *words, "custom", *words[:-1]]
