"""What an OpenAI agent's later prompts have."""

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.adapters.openai_agents.helpers import (
    failure,
    on_each_provider,
)
from tests.conformance.script import script
from tests.conformance.talk import (
    call,
    results,
    said,
)
from tests.harness import YES, answer
from tests.providers import PNG, Call, Think


@on_each_provider
def test_blank_text_and_half_a_character_leave_a_session_usable(talk_to, provider):
    talk = talk_to(f"on_{provider}")
    talk.run(script([call("odd_name")], [["say", "\n\n"]]))
    assert "report-?.txt" in results(talk.next_prompt())[0]


@on_each_provider
def test_a_file_that_the_provider_refuses_is_left_out_afterwards(talk_to, player, provider):
    talk = talk_to(f"on_{provider}")
    talk.run("first", files=[pb.File(name="good.png", media_type="image/png", data=PNG)])
    bad = pb.File(name="bad.pdf", media_type="application/pdf", data=b"not a PDF")
    assert failure(talk, "second", files=[bad]).reason == "REQUEST_REFUSED"
    player.forget()
    prompt = talk.next_prompt()
    assert [entry[1] for entry in prompt if entry[0] == "file"] == ["image/png"]
    assert "'bad.pdf' (application/pdf) was left out" in said(prompt, "user")[-2]


def test_claudes_thinking_goes_only_when_the_callers_tools_change(talk_to, player):
    talk = talk_to("on_anthropic")
    tools = [{"name": "locate", "description": "Finds the user."}]
    thinks = [Think("hm"), "so"]
    with player.script([thinks, [Think("hm"), Call("locate")], thinks, thinks, thinks]) as model:
        talk.run("one", tools=tools)
        talk.run(resume=[answer(*talk.ask("two", tools=tools), "Rome")])
        talk.run("three")
        talk.run("four", tools=tools)
    thoughts = [sum(isinstance(entry, Think) for entry in request.entries) for request in model.requests]
    assert thoughts == [0, 1, 0, 1, 0]


def test_a_resumed_step_keeps_its_order_and_shows_the_edit(talk_to, player, path):
    talk = talk_to("on_responses")
    calls = [Call("guarded", {"path": path, "line": "a"}), Call("note", {"path": path, "line": "free"})]
    with player.script([[Think("hm"), *calls], "done"]) as model:
        talk.run(resume=[answer(*talk.ask("go"), {**YES, "editedArgs": {"path": path, "line": "b"}})])
    _, thought, gated, free, *outputs = model.requests[-1].entries
    assert (thought, gated.args["line"], free.name) == (Think("hm"), "b", "note")
    assert [output.value for output in outputs] == ["noted free", "guarded b"]


def test_a_finished_tools_image_is_still_an_image_after_a_cancel(desk, player, path):
    desk.start(script([call("photo"), call("hang", path=path)])).until("tool_result")
    desk.cancel()
    with player.script(["seen"]) as model:
        desk.run("next")
    (photo,), _ = (item["output"] for item in model.requests[0].body["input"] if "output" in item)
    assert (photo["type"], photo["image_url"]) == ("input_image", "data:image/png;base64,//4=")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_text_files_and_data_reach_the_model_as_text(desk, encoding):
    file = pb.File(name="a.csv", media_type="text/csv", data="José,Köln".encode(encoding))
    desk.run("read", files=[file], data_json='{"n":1}')
    assert said(desk.next_prompt(), "user") == ['read\n\n{"n": 1}', "a.csv:\nJosé,Köln", "next"]
