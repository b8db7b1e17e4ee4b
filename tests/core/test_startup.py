"""Starting a server: its targets, its refusals, and what standard tools see of it."""

import socket
import sqlite3
import subprocess
import sys

import pytest
from grpc_reflection.v1alpha import reflection_pb2

from runcontrol_server.commands.serve import serve
from runcontrol_server.contract.settings import Listen
from runcontrol_server.testing import Server
from tests.core.conftest import SCRIPTED
from tests.harness import ROOT, Api, answer


def refusal(folder, *arguments, lines=1):
    command = [sys.executable, "-m", "runcontrol", "serve", "--listen", "127.0.0.1:0", *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
    output = result.stdout + result.stderr
    assert (result.returncode, len(output.splitlines())) == (1, lines), output
    return output


@pytest.mark.parametrize(
    ("targets", "cause"),
    [
        (["nowhere"], "is not a folder, module:attribute or file.py:attribute"),
        (["missing.py:agent"], "there is no file missing.py"),
        (["no_such_module:agent"], "No module named 'no_such_module'"),
        (["mine.py:other"], "has no attribute 'other'"),
        (["mine.py:number"], "neither a function of one argument"),
        (["broken.py:agent"], "broken.py:2: division by zero"),
        (["crashes.py:agent"], "died while it was importing"),
        (["."], "neither it nor a folder in it has"),
        (["mine:agent", "mine.py:agent"], "Two agents are named 'agent'"),
    ],
)
def test_a_wrong_target_stops_start_up_with_one_line(tmp_path, targets, cause):
    (tmp_path / "mine.py").write_text("number = 1\ndef agent(run): pass\n")
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    (tmp_path / "crashes.py").write_text("import os; os._exit(0)\n")
    assert cause in refusal(tmp_path, *targets)


def test_every_broken_agent_is_reported_at_once(tmp_path):
    (tmp_path / "mine.py").write_text("def make(): return 1\n")
    for name in "first", "second":
        (tmp_path / "team" / name).mkdir(parents=True)
        (tmp_path / "team" / name / "langgraph.json").write_text("{}")
    output = refusal(tmp_path, "mine.py:other", "mine.py:make", "team", "missing.py:agent", lines=5)
    for cause in "no attribute 'other'", "called as a factory", "in first", "in second", "no file missing.py":
        assert cause in output


def test_a_file_finds_modules_in_the_current_folder(tmp_path, monkeypatch, session):
    (tmp_path / "settings_of_shop.py").write_text("WORD = 'found'\n")
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/bot.py").write_text("from settings_of_shop import WORD\ndef agent(run): return WORD\n")
    monkeypatch.chdir(tmp_path)
    with Server("deep/bot.py:agent") as server:
        assert Api(server.address).run(session, "hi").text == "found"


def write_projects(folder, bot):
    """Two folders whose modules have the same names. Gives their targets."""
    for name in "first", "second":
        (folder / name / "parts").mkdir(parents=True)
        for module in "words.py", "parts/__init__.py", "parts/words.py":
            (folder / name / module).write_text(f"WORD = {name!r}\n")
        (folder / name / "bot.py").write_text(bot)
    return [f"{name}={folder / name}/bot.py:agent" for name in ("first", "second")]


@pytest.mark.parametrize(
    ("bot", "module"),
    [
        ("import words\ndef agent(run): return words.WORD\n", "words.py"),
        ("from parts.words import WORD\ndef agent(run): return WORD\n", "parts/__init__.py"),
        ("def agent(run):\n    from words import WORD\n    return WORD\n", "words.py"),
    ],
    ids=["module", "package", "inside a run"],
)
def test_an_agent_that_would_import_another_targets_module_for_its_own_is_refused(tmp_path, bot, module):
    output = refusal(tmp_path, *write_projects(tmp_path, bot))
    assert "second/bot.py imports" in output and f"another target's {tmp_path}/first/{module}" in output


def test_a_file_whose_package_has_a_taken_name_is_refused(tmp_path):
    for name in "first", "second":
        (tmp_path / name / "shop").mkdir(parents=True)
        (tmp_path / name / "shop/__init__.py").touch()
        (tmp_path / name / "shop/bot.py").write_text("def agent(run): pass\n")
    output = refusal(tmp_path, "first=first/shop/bot.py:agent", "second=second/shop/bot.py:agent")
    assert f"'shop' already means {tmp_path}/first/shop/__init__.py" in output


def test_targets_may_have_files_of_one_name_that_they_share_or_do_not_import(tmp_path, session):
    targets = write_projects(tmp_path, "import words\ndef agent(run): return f'{words.WORD} {__file__}'\n")
    (tmp_path / "second/words.py").unlink()
    (tmp_path / "second/words.py").symlink_to(tmp_path / "first/words.py")
    (tmp_path / "third").mkdir()
    (tmp_path / "third/parts.py").write_text("import parts\ndef third(run): return parts.WORD\n")
    with Server(*targets, f"{tmp_path}/third/parts.py:third") as server:
        api = Api(server.address)
        assert api.run(session, "hi", agent="second").text == f"first {tmp_path}/second/bot.py"
        assert api.run(f"{session}-third", "hi", agent="third").text == "first"


def test_a_taken_port_or_an_open_address_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "the port is taken" in refusal(tmp_path, SCRIPTED, "--listen", taken.getsockname()[1])
    assert "--trust-network" in refusal(tmp_path, SCRIPTED, "--listen", "0.0.0.0:0")


def test_an_address_that_is_not_this_machines_is_told_from_a_taken_port(tmp_path):
    for option in "--listen", "--http":
        assert refusal(tmp_path, SCRIPTED, option, "192.0.2.1:0", "--trust-network").endswith(
            ": the address is not this machine's\n"
        )


def test_a_url_is_not_taken_for_another_machines_address():
    for text in "http://127.0.0.1:8080", "[::1":
        with pytest.raises(ValueError, match="is not HOST:PORT"):
            Listen.parse(text)
    assert Listen.parse("LocalHost:8080").is_loopback


def test_a_price_may_be_written_with_spaces():
    assert serve.make_context("serve", [SCRIPTED, "--price", "m = 1, 2"]).params["price"] == (("m", (1, 2)),)


def test_a_locked_foreign_or_newer_database_is_refused_and_left_alone(tmp_path):
    with Server(SCRIPTED, db=tmp_path / "ours.db"):
        assert "locked by another RunControl server" in refusal(tmp_path, SCRIPTED, "--db", "ours.db")
    with sqlite3.connect(tmp_path / "ours.db") as ours, sqlite3.connect(tmp_path / "theirs.db") as theirs:
        ours.execute("UPDATE runcontrol_format SET version = 99")
        theirs.execute("CREATE TABLE invoices (id)")
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be taken for one" * 10)
    before = {name: (tmp_path / name).read_bytes() for name in ("theirs.db", "notes.txt")}
    assert "format 99" in refusal(tmp_path, SCRIPTED, "--db", "ours.db")
    assert "'invoices'" in refusal(tmp_path, SCRIPTED, "--db", "theirs.db")
    assert "not a database" in refusal(tmp_path, SCRIPTED, "--db", "notes.txt")
    assert "No such file" in refusal(tmp_path, SCRIPTED, "--db", "no/folder/x.db")
    assert before == {name: (tmp_path / name).read_bytes() for name in before}


@pytest.fixture(scope="module")
def functions(serve_agents, tmp_path_factory):
    package = tmp_path_factory.mktemp("targets") / "shop"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "words.py").write_text("WORD = 'hello'\n")
    (package / "agents.py").write_text(
        "from .words import WORD\n"
        "async def coroutine(run):\n    '''Greets.\n\n    At length.'''\n    return WORD\n"
        "def function(run):\n    with run.tool('t') as use:\n        use.result = 1\n    return WORD\n"
        "def generator(run):\n    yield from WORD\n"
        "async def structured(run):\n    return {'got': run.input.data}\n"
        "def factory(model='small'):\n    return coroutine\n"
        "async def async_factory():\n    return generator\n"
        "def decorated(*arguments):\n    return function(*arguments)\n"
    )
    names = "coroutine", "function", "generator", "structured", "factory", "async_factory", "decorated"
    return Api(serve_agents(*(f"{package}/agents.py:{name}" for name in names)).address)


@pytest.mark.parametrize(
    "agent", ["coroutine", "function", "generator", "factory", "async_factory", "decorated"]
)
def test_any_kind_of_function_is_an_agent(functions, session, agent):
    assert functions.run(session, "hi", agent=agent).text == "hello"


def test_a_function_can_take_and_give_json(functions, session):
    assert functions.run(session, data_json="[1]", agent="structured").run.output_json == '{"got":[1]}'
    first = functions.ListAgents().agents[0]
    assert (first.name, first.description, first.framework) == ("coroutine", "Greets.", "plain")


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_describes_the_service(functions, version):
    describe = functions.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    )
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol="runcontrol.v1.RunControl")
    response = reflection_pb2.ServerReflectionResponse.FromString(
        next(describe(iter([request.SerializeToString()])))
    )
    assert b"StartRun" in response.file_descriptor_response.file_descriptor_proto[0]


def test_the_example_asks_before_it_sends(serve_agents, session):
    api = Api(serve_agents(f"{ROOT}/examples/plain.py:mailer").address)
    (interrupt,) = api.run(session, "hello").run.interrupts
    assert api.run(session, resume=[answer(interrupt, {"approved": True})]).text == "Sent."
