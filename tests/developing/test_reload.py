import json
import os
import signal
from contextlib import contextmanager

import psutil
import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.harness import Api, eventually, new_id, refused
from tests.telemetry.support import records

AGENT = """
import asyncio, json, os, subprocess
from pathlib import Path
import words

HERE = Path(__file__).parent
PROMPT = (HERE / "prompt.txt").read_text()
(HERE / "generated.py").write_text("")
left = []

async def agent(run):
    if run.input.text == "leave":
        left.extend([asyncio.create_task(asyncio.sleep(600)), subprocess.Popen(["sleep", "600"])])
        return str(left[-1].pid)
    if run.input.text.startswith("/"):
        run.say("waited ")
        while not os.path.exists(run.input.text):
            await asyncio.sleep(0.01)
    import late
    run.say(f"{words.WORD} {late.WORD} {PROMPT}")
"""


def save(path, text):
    """As editors do."""
    path.parent.mkdir(exist_ok=True)
    (draft := path.with_name(f".{path.name}.swp")).write_text(text)
    draft.replace(path)


def outcomes(server):
    lines = records(server, logger="runcontrol.reload")
    return [line["message"] for line in lines if line["message"].startswith(("Reloaded", "The new code"))]


@contextmanager
def reloading(server, outcome="Reloaded"):
    count = len(outcomes(server))
    yield
    eventually(lambda: any(outcome in message for message in outcomes(server)[count:]), 120)


@pytest.fixture(scope="module", params=["process", "shared"])
def project(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name, text in {
        "mine.py": AGENT,
        "words.py": "WORD = 0",
        "late.py": "WORD = 0",
        "prompt.txt": "p",
    }.items():
        (folder / name).write_text(text)
    options = ["--reload", "--isolation", request.param]
    options += ["--workspaces", folder / "workspaces"] * (request.param == "process")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        server = Server(
            "mine.py:agent", *options, db=folder / "ledger.db", env={"PYTHONDONTWRITEBYTECODE": ""}
        )
    with server:
        eventually(lambda: "Watching" in server.log)
        yield folder, server, Api(server.address)


isolated = pytest.mark.parametrize("project", ["process"], indirect=True)


def test_an_active_run_finishes_on_the_old_code_and_a_new_one_has_the_new(project, session, path):
    folder, server, api = project
    before = api.run(new_id(), "hi").text
    with reloading(server):
        save(folder / "words.py", "WORD = 1")
    active = api.start(session, path)
    active.until("text_delta")
    with reloading(server):
        save(folder / "late.py", "WORD = 'new'")
    assert api.run(new_id(), "hi").text.startswith("1 new")
    open(path, "w").close()
    assert (active.finish().status, active.text) == (pb.RUN_STATUS_COMPLETED, f"waited 1{before[1:]}")
    assert api.run(session, "hi").text.startswith("1 new")
    # Of the watchdogs, one for each version of the code, only the latest stays.
    children = psutil.Process(server.process.pid).children
    eventually(lambda: sum(child.status() != psutil.STATUS_ZOMBIE for child in children()) == 1)


@isolated
def test_an_edit_counts_at_once_even_if_it_keeps_the_size_and_the_time_and_so_does_a_prompt(project):
    folder, server, api = project
    save(folder / "words.py", "WORD = 2")
    # The event of the save has yet to come.
    assert api.run(new_id(), "hi").text.startswith("2 ")
    stat = (folder / "words.py").stat()
    with reloading(server):
        (folder / "draft").write_text("WORD = 3")
        os.utime(folder / "draft", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        (folder / "draft").replace(folder / "words.py")
    with reloading(server):
        (folder / "prompt.txt").write_text("be brief")
    text = api.run(new_id(), "hi").text
    assert text.startswith("3 ") and text.endswith("be brief")


@isolated
def test_code_that_does_not_load_leaves_the_old_and_says_why(project):
    folder, server, api = project
    before = api.run(new_id(), "hi").text
    with reloading(server, "SyntaxError"):
        save(folder / "words.py", "WORD = (")
    assert "words.py" in outcomes(server)[-1]
    count = len(outcomes(server))
    with reloading(server, "ValueError"):
        save(folder / "words.py", "raise ValueError('one\\ntwo')")
    assert len(outcomes(server)) == count + 1 and records(server, traceback="two")
    with reloading(server, "No module named 'parts'"):
        save(folder / "words.py", "from parts.word import WORD")
    assert api.run(new_id(), "hi").text == before
    with reloading(server):
        save(folder / "parts" / "word.py", "WORD = 4")
    assert api.run(new_id(), "hi").text.startswith("4 ")


@isolated
def test_a_session_that_has_left_work_gets_the_new_code_and_keeps_its_process(project, session):
    folder, server, api = project
    process = psutil.Process(int(api.run(session, "leave").text))
    with reloading(server):
        save(folder / "words.py", "WORD = 5")
    assert api.run(session, "hi").text.startswith("5 ")
    assert process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    api.DeleteSession(session_id=session)


@isolated
def test_a_run_waits_for_the_import_and_can_be_cancelled_meanwhile(project, session, path):
    folder, server, api = project
    count = len(records(server, message="Reloading"))
    save(
        folder / "words.py",
        f"import os, time\nwhile not os.path.exists({path!r}): time.sleep(0.01)\nWORD = 6",
    )
    eventually(lambda: len(records(server, message="Reloading")) > count)
    waiting, cancelled = api.start(new_id(), "hi"), api.start(session, "hi")
    for stream in waiting, cancelled:
        stream.until("run_accepted")
    assert api.Cancel(session_id=session).run.stop.method == pb.STOP_METHOD_NOT_STARTED
    with reloading(server):
        open(path, "w").close()
    waiting.finish()
    assert waiting.text.startswith("6 ")


@isolated
def test_ledgers_workspaces_caches_and_what_the_import_writes_are_not_code(project):
    folder, server, api = project
    count = len(records(server, message="Reloading"))
    api.run(new_id(), "hi")
    save(folder / "env" / "pyvenv.cfg", "")
    for name in (
        "workspaces/a.py",
        "env/a.py",
        ".cache/a.py",
        "node_modules/a.py",
        "notes.txt",
        "generated.py",
    ):
        save(folder / name, "changed")
    with reloading(server):
        save(folder / "words.py", "WORD = 7")
    assert [line["changed"] for line in records(server, message="Reloading")[count:]] == [
        f"{folder}/words.py"
    ]


GRAPH = """
import os
from langgraph.graph import START, MessagesState, StateGraph

WORD = os.environ["WORD"]
graph = StateGraph(MessagesState).add_node("say", lambda state: {"messages": [("ai", WORD)]})
graph = graph.add_edge(START, "say").compile()
"""


def test_langgraph_json_and_its_variables_are_followed(tmp_path, session):
    def configure(name):
        save(
            tmp_path / "app" / "langgraph.json",
            json.dumps({"graphs": {name: "./g.py:graph"}, "env": "../.env"}),
        )

    configure("first")
    save(tmp_path / "app" / "g.py", GRAPH)
    save(tmp_path / ".env", "WORD=old")
    with Server(tmp_path / "app", "--reload") as server:
        api = Api(server.address)
        assert api.run(session, "hi").text == "old"
        with reloading(server):
            save(tmp_path / ".env", "WORD=new")
        assert api.run(session, "hi").text == "new"
        with reloading(server):
            configure("second")
        assert [agent.name for agent in api.ListAgents().agents] == ["second"]
        assert refused(api.run, session, "hi").reason == "AGENT_NOT_FOUND"
        assert server.stop(signal.SIGTERM) == 0
        assert not records(server, level="ERROR")


def test_yaml_agents_are_followed_and_a_new_one_is_served(tmp_path):
    def declare(name, description):
        text = f"name: {name}\nmodel: gemini-2.5-flash\ninstruction: Help.\ndescription: {description}\n"
        save(tmp_path / name / "root_agent.yaml", text)

    def described():
        return {agent.name: agent.description for agent in Api(server.address).ListAgents().agents}

    declare("desk", "old")
    with Server(tmp_path, "--reload") as server:
        declare("desk", "new")
        declare("shop", "more")
        eventually(lambda: described() == {"desk": "new", "shop": "more"}, 120)
