"""Graphs of each shape keep their position through a pause and through a crash."""

import json
import os
import signal
from pathlib import Path

import pytest
from langchain_core.exceptions import ModelRefusalError

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.agent.provider_errors import recognise
from tests.conformance.player import prompt_of
from tests.conformance.script import script
from tests.conformance.talk import call, has, lines, results, said, until_all
from tests.harness import answer

COMPLETED = pb.RUN_STATUS_COMPLETED


def kill(talk, stream, path):
    os.kill(int(stream.of("custom")[0].value_json), signal.SIGKILL)
    stream.until("run_continued")
    Path(f"{path}.go").touch()
    return stream.finish()


def pause(talk, stream, path):
    pausing = talk.api.stub.Cancel.future(api.CancelRequest(session_id=talk.session, after_step=True))
    stream.until("run_stopping")
    Path(f"{path}.go").touch()
    assert pausing.result().run.status == pb.RUN_STATUS_CANCELLED
    assert "d" not in lines(path)
    return proceed(talk, path)


def cancel(talk, stream, path):
    talk.cancel()
    Path(f"{path}.go").touch()
    return proceed(talk, path)


def proceed(talk, path):
    return talk.run(proceed=True, expect=None, labels={"path": path}).run


def disturbed(how, talk, path, text="", ready=lambda stream: True, **fields):
    """Gives the run that ends the turn."""
    stream = talk.start(text, labels={"path": path}, **fields)
    until_all(stream, has("waiting"), ready)
    return how(talk, stream, path)


def shown(talk):
    replies = (message for message in talk.messages() if message.role == pb.ROLE_ASSISTANT)
    return [reply.text for reply in replies if reply.text and not reply.incomplete]


def once(how, names):
    """Only the node that was cut off runs again."""
    return list(names if how is pause else names.replace("b", "bb"))


either = pytest.mark.parametrize("how", [pause, kill])


@either
@pytest.mark.parametrize("graph", ["chain", "as_node", "invoked", "invoked_in_a_thread", "handled"])
def test_a_graph_goes_on_after_its_finished_nodes(talk_to, path, graph, how):
    talk = talk_to(graph)
    assert disturbed(how, talk, path, "go").status == COMPLETED
    assert (lines(path), shown(talk)) == (once(how, "abcd"), list("abcd"))


def test_a_pause_comes_between_the_nodes_of_a_subgraph(talk_to, path):
    talk = talk_to("invoked")
    stream = talk.start("go", labels={"path": path})
    until_all(stream, has("waiting"))
    steer = talk.start("stop", on_busy=api.ON_BUSY_STEER, labels={"path": f"{path}2"})
    steer.until("run_accepted")
    Path(f"{path}.go").touch()
    Path(f"{path}2.go").touch()
    assert (steer.finish().status, lines(path), lines(f"{path}2")) == (COMPLETED, list("ab"), list("abcd"))


def test_a_burst_of_steering_messages_is_the_last_message(talk_to, path):
    talk = talk_to("rewriting")
    until_all(talk.start("go", labels={"path": path}), has("waiting"))
    steers = []
    for text in "use staging", "please":
        steers.append(talk.start(text, on_busy=api.ON_BUSY_STEER, labels={"path": path}))
        steers[-1].until("run_accepted")
    Path(f"{path}.go").touch()
    assert steers[-1].finish().status == COMPLETED
    assert said(prompt_of(talk.player.played[-1][0]), "user") == ["go", "use staging\n\nplease"]


def test_a_subgraph_that_remembers_takes_its_new_input(talk_to, path):
    talk = talk_to("remembered")
    Path(f"{path}0.go").touch()
    talk.run("first", labels={"path": f"{path}0"})
    assert (disturbed(pause, talk, path, "second").status, lines(path)) == (COMPLETED, list("abcd"))


def test_a_subgraph_without_checkpoints_is_one_step(talk_to, path):
    assert (disturbed(pause, talk_to("unsaved"), path, "go").status, lines(path)) == (COMPLETED, list("abcd"))


@either
@pytest.mark.parametrize("graph", ["tasks", "tasks_in_threads"])
def test_an_entrypoint_gets_its_finished_tasks_back(talk_to, player, path, graph, how):
    talk = talk_to(graph)
    run = disturbed(how, talk, path, "hello")
    assert (json.loads(run.output_json), lines(path)) == (["ok", *"abcd"], once(how, "abcd"))
    assert (shown(talk), len(player.played)) == (["ok"], 1)


@either
def test_the_finished_ones_of_a_fan_out_do_not_run_again(talk_to, path, how):
    run = disturbed(how, talk_to("fanned"), path, data_json="{}")
    assert (json.loads(run.output_json), lines(path)) == ({"done": list("abcd")}, once(how, "abcd"))


def test_a_parallel_node_that_finished_is_heard_once(talk_to, path):
    talk = talk_to("in_parallel")
    disturbed(kill, talk, path, "go", lambda stream: stream.text == "a")
    assert (sorted(lines(path)), shown(talk)) == (list("abb"), ["a", "b"])


@pytest.mark.parametrize("how", [cancel, kill])
def test_a_node_that_asks_its_model_again_gets_its_commands_and_artifacts_back(talk_to, path, how):
    talk = talk_to("all_in_one")
    run = disturbed(how, talk, path, script([call("plan", line="a"), call("draw", line="b")]))
    assert (run.status, sorted(lines(path)), talk.state()) == (COMPLETED, ["a", "b"], {"plan": "a 3"})
    assert results(talk.next_prompt()) == ['"planned"', '"drawn"']


def test_direct_calls_give_their_own_values_and_errors_again(talk_to, path):
    talk = talk_to("calling")
    disturbed(kill, talk, path, "go")
    assert (shown(talk), lines(path)) == (["[{2}, {3}, ('k',), {5}]"], list("nnnkn"))


def test_middleware_changes_a_result_once(talk_to, path):
    talk = talk_to("stamping")
    text = script([call("note", path=path, line="a"), call("wait")])
    disturbed(kill, talk, path, text, lambda stream: stream.of("tool_result"))
    prompt = prompt_of(talk.player.played[-1][0])
    assert (sorted(results(prompt)), lines(path)) == (['"noted a!"', '"waited!"'], ["a"])


def test_an_answer_outlives_a_crash(talk_to, path):
    talk = talk_to("questions")
    (name,) = talk.ask("go")
    (age,) = disturbed(kill, talk, path, resume=[answer(name, "Ada")]).interrupts
    assert talk.run(resume=[answer(age, 36)], labels={"path": path}).text == "Ada is 36"


def test_an_answer_is_not_taken_for_the_next_question(talk_to, path):
    talk = talk_to("questions_in_parallel")
    resume = [answer(asked, "36") for asked in talk.ask("go")]
    (town,) = disturbed(cancel, talk, path, resume=resume).interrupts
    assert talk.run(resume=[answer(town, " Bath")]).text == "36 Bath"


@pytest.mark.parametrize("graph", ["break_before", "break_after"])
def test_a_crash_does_not_pass_a_breakpoint(talk_to, path, graph):
    talk = talk_to(graph)
    (stop,) = disturbed(kill, talk, path, script([call("note", path=path, line="a")])).interrupts
    assert (stop.reason, lines(path)) == ("langgraph:breakpoint", [])
    talk.run(resume=[answer(stop, None)], labels={"path": path}, expect=None)
    assert lines(path) == ["a"]


def test_a_node_whose_edge_failed_runs_again(talk_to, path):
    talk = talk_to("misrouted")
    talk.run("go", pb.RUN_STATUS_FAILED, labels={"path": path})
    Path(f"{path}.go").touch()
    assert (proceed(talk, path).status, lines(path), shown(talk)) == (COMPLETED, list("aad"), ["a", "d"])


@pytest.mark.parametrize("streaming", [api.STREAMING_TOKENS, api.STREAMING_MESSAGES])
@pytest.mark.parametrize("graph", ["rewriting", "checked"])
def test_a_reply_is_still_checked_after_a_crash(talk_to, player, path, graph, streaming):
    talk = talk_to(graph)
    disturbed(kill, talk, path, script([["say", "quiet"]]), streaming=streaming)
    assert (shown(talk), len(player.played)) == (["QUIET"], 1)


def test_a_limit_on_model_calls_spans_a_crash(talk_to, player, path):
    notes = ([call("note", path=path, line=line)] for line in "ab")
    disturbed(kill, talk_to("limited"), path, script([call("wait")], *notes))
    assert (lines(path), len(player.played)) == (["a"], 2)


def test_the_recursion_limit_spans_a_crash(talk_to, path):
    run = disturbed(kill, talk_to("looping"), path, data_json="{}")
    assert ("GraphRecursionError" in run.failure.message, lines(path)) == (True, list("abbcd"))


def test_a_crash_after_the_last_reply_keeps_the_output(talk_to, player, path):
    verdict = {"answer": "yes", "score": 3}
    run = disturbed(kill, talk_to("structured"), path, script([["output", verdict]]))
    assert (json.loads(run.output_json), len(player.played)) == (verdict, 1)


def test_a_crash_after_a_tool_that_returns_directly_keeps_the_answer(talk_to, path):
    talk = talk_to("returning")
    disturbed(kill, talk, path, script([call("note", path=path, line="a")]))
    assert (shown(talk), lines(path)) == (["noted a"], ["a"])


def test_a_models_refusal_is_not_retryable():
    error = recognise(ModelRefusalError())
    assert (error.reason, error.retryable) == ("REQUEST_REFUSED", False)


@pytest.mark.parametrize(
    ("graph", "how"), [("untracked", kill), ("untracked", pause), ("untracked_inside", kill)]
)
def test_a_graph_does_not_go_on_without_an_untracked_value(talk_to, player, path, graph, how):
    talk = talk_to(graph)
    with player.script(lambda request: ["ok"]) as model:
        assert "'token' is gone" in disturbed(how, talk, path, "go").failure.message
        talk.run("again", labels={"path": path})
    assert [request.entries[-1].text for request in model.requests] == ["The token is t"]
