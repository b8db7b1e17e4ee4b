"""The `runcontrol` command, run as a process."""

import json
import re
import signal
import subprocess

import pytest

from runcontrol import Client
from runcontrol.cli import tree
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.client.support import COMMAND, environment, targets
from tests.harness import ROOT, eventually, free_port


def objects(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def spawn(server):
    def spawn(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([COMMAND, *arguments], env=environment(server), text=True, **pipes)

    return spawn


def test_run_prints_the_answer_apart_from_everything_else(cli, session, tmp_path):
    (tmp_path / "a.txt").write_text("attached")
    done = cli(
        "run", "-a", "rich", "-s", session, "--data", "[1]", "--state", '{"k": 2}', "-f", tmp_path / "a.txt"
    )
    *answer, output = done.stdout.splitlines()
    assert answer == ["Let me add.", "It is 3."]
    assert json.loads(output) == {"data": [1], "state": {"k": 2}}
    assert "→ add(" in done.stderr and "completed; 15 tokens, 1 tool call, $0.2500" in done.stderr
    assert cli("blob", session, re.search(r"blob (\w+)", done.stderr)[1]).stdout == "attached"


def test_run_reads_standard_input_and_prints_json_events(cli, session):
    events = objects(
        cli("run", "-", "--json", input="a\nb", RUNCONTROL_AGENT="echo", RUNCONTROL_SESSION=session)
    )
    assert "".join(event["textDelta"]["text"] for event in events if "textDelta" in event) == "a\nb"
    assert (events[-1]["sessionId"], events[-1]["runEnded"]["status"]) == (session, "RUN_STATUS_COMPLETED")


def test_variables_lose_the_line_ending_and_byte_order_mark_of_their_file(cli, control, session):
    cli("run", "hi", RUNCONTROL_AGENT="\ufeffecho\r", RUNCONTROL_SESSION=f"{session} \n", RUNCONTROL_CA="\r")
    assert control.get_session(session).agent == "echo"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("run -a broken go", 1, "AGENT_ERROR"),
        ("run -a echo --data {", 2, "not valid JSON"),
        ("run -a echo --run-id r hi", 2, "needs session_id"),
        ("run -a echo caf\udce9", 2, "not valid UTF-8"),
        ("run -a count --timeout 0.01 9999", 3, "cancelled (timeout"),
        ("messages nowhere", 5, "SESSION_NOT_FOUND"),
        ("run -a echo -s s --replace= hi", 2, "'--replace': it is empty"),
        ("run -a echo --session= hi", 2, "it is empty"),
        ("fork s --at=", 2, "'--at': it is empty"),
        ("cancel s --grace nan", 2, "nan is not a number"),
        ("serve agent.py --timeout nan", 2, "nan is not a number"),
        ("cancel", 2, "give either"),
        ("agents --address server.invalid:1 --token t", 2, "clear text"),
    ],
)
def test_the_exit_code_and_message_say_what_went_wrong(cli, arguments, code, message):
    assert message in cli(*arguments.split(), code=code).stderr


def test_an_absent_server_is_an_error_in_json_too(cli):
    done = cli("sessions", "--json", "--address", f"127.0.0.1:{free_port()}", code=7)
    assert (done.stdout, json.loads(done.stderr)["error"]["code"]) == ("", "UNAVAILABLE")


def test_ctrl_c_stops_the_run_before_the_command_ends(spawn, gate):
    with spawn("run", "-a", "gated", gate.text) as process:
        assert process.stdout.read(7) == "before "
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and gate.agent_stopped
        assert "cancelled" in process.stderr.read()


def test_a_closed_pipe_stops_the_run_quietly(spawn, control, session):
    with spawn("run", "-a", "count", "-s", session, "99999") as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == ""
    assert next(control.list_runs(session)).status == pb.RUN_STATUS_CANCELLED


def test_a_closed_pipe_ends_a_ledger_command_quietly(spawn, tmp_path):
    with Server(*targets(), db=tmp_path / "ledger.db") as other, Client(other.address) as client:
        client.create_session(agent="echo")
    with spawn("ledger", "prune", "--older-than=0s", "--dry-run", "--db", tmp_path / "ledger.db") as process:
        process.stdout.close()
        assert process.stderr.read() == ""


def test_a_run_is_paused_and_proceeds_and_the_listings_show_it(cli, spawn, control, gate):
    session, _ = cli("run", "-a", "builder", "--detach", gate.text).stdout.split()
    eventually(lambda: gate.builds)
    with spawn("cancel", session, "--after-step") as pausing:
        next(event for _, event in control.watch(session) if event.HasField("run_stopping"))
        assert "pausing" in cli("runs", session).stdout
        gate.open()
        assert f"runcontrol proceed {session}" in pausing.stderr.read()
    assert cli("proceed", session).stdout == "It is live.\n"
    assert "(proceed)" in cli("runs", session).stdout
    assert re.search(r"builder +plain +tokens +yes", cli("agents").stdout)


def test_run_shows_that_it_went_on_after_a_crash(spawn, gate):
    settings = '{"read_only": true}'
    with spawn("run", "-a", "builder", "--on-crash", "continue", "--settings", settings, gate.text) as run:
        gate.kill_builder()
        gate.open()
        said, notes = run.communicate()
    assert said == "Building.\nIt is live.\n" and "build({}) [read only]" in notes
    assert "The run goes on (worker lost)." in notes and "completed, went on 1 time" in notes


def test_a_detached_run_is_watched_cancelled_and_its_queue_released(cli, spawn, control, gate):
    session, run = cli("run", "-a", "gated", "--detach", gate.text).stdout.split()
    assert "SESSION_BUSY" in cli("run", "-s", session, "more", code=6).stderr
    with (
        control.stream(gate.text, session_id=session, on_busy="enqueue") as queued,
        spawn("watch", session, run) as watcher,
    ):
        assert watcher.stdout.read(7) == "before "
        done = cli("cancel", session, run, "--rewind", "--reason", "enough")
        assert "enough" in done.stdout and "Rewound 1 run." in done.stdout and "release" in done.stderr
        assert watcher.wait() == 3
        gate.open()
        cli("release", session)
        assert queued.wait().status == "completed"


def test_cancel_stops_every_run_that_matches(cli, control, gate, session):
    with (
        control.stream(gate.text, agent="gated", user_id=session, labels={"k": "v"}) as doomed,
        control.stream(gate.text, agent="gated", user_id=session) as spared,
    ):
        done = cli("cancel", "--agent", "gated", "--user", session, "--label", "k=v", "--json")
        assert [run["runId"] for run in objects(done)] == [doomed.run_id]
        gate.open()
        assert (doomed.wait().status, spared.wait().status) == ("cancelled", "completed")


def test_resume_lists_and_answers_interrupts_and_rewind_names_their_effects(cli, session):
    assert "pay(" in cli("run", "-a", "payer", "-s", session, "go", code=4).stderr
    (interrupt,) = objects(cli("resume", session, "--json", code=4))
    assert cli("resume", session, "--edit", interrupt["id"], '{"amount": 9}').stdout == "paid 9\n"
    lines = cli("rewind", session, "--last", "1").stdout.splitlines()
    assert lines == ["Rewound 2 runs.", 'Not taken back: pay({"amount":9}), succeeded']


def test_runs_draws_rewound_branches(cli, control, session):
    def run(name):
        control.run(f"say {name}", agent="echo", session_id=session, run_id=name)

    for name in "abc":
        run(name)
    control.rewind(session, last=2)
    run("d")
    rows = [re.split(r"\s\s+", line) for line in cli("runs", session).stdout.splitlines()[1:]]
    assert [(row[0], row[1], row[3]) for row in rows] == [
        ("● a", "completed", "say a"),
        ("├─○ b", "completed, rewound", "say b"),
        ("│ ○ c", "completed, rewound", "say c"),
        ("● d", "completed", "say d"),
    ]


def test_a_long_conversation_stays_on_the_left_edge_with_its_branches_nested():
    def run(name, previous, rewound=False):
        return pb.Run(run_id=name, previous_run_id=previous, rewound=rewound, start_time={})

    trunk = [run(str(number), str(number - 1)) for number in range(5000)]
    branches = [run("x", "4999", True), run("y", "x", True), run("z", "x", True), pb.Run(run_id="queued")]
    lines = [lead + each.run_id for lead, each in tree.lay_out(trunk + branches)]
    assert lines[4998:] == ["●4998", "●4999", "└─○x", "  ├─○y", "  ○z", "·queued"]


def test_a_fork_is_listed_read_and_deleted(cli, control, session):
    for text in "first", "second":
        control.run(text, agent="echo", session_id=session, user_id=session)
    fork = cli("fork", session).stdout.strip()
    listed = cli("sessions", "--user", session, "--limit", "1")
    assert listed.stdout.splitlines()[1].split()[:4] == [fork, "echo", session, "idle"]
    assert "newest 1" in listed.stderr
    assert cli("messages", fork, "-n", "2").stdout.split() == ["user:", "second", "assistant:", "second"]
    cli("delete", fork, input="n\n", code=1)
    cli("delete", fork, "--yes")
    assert [each.session_id for each in control.list_sessions(user_id=session)] == [session]


def test_no_command_lets_text_drive_the_terminal(cli, session):
    text = "a\x1b]0;title\x07\x1b[2J\x9b2J\x08\u202eb"
    printed = [
        cli("run", "-a", "unruly", "-s", session, text, code=4),
        cli("resume", session, code=4),
        cli("messages", session),
        cli("runs", session),
        cli("sessions", session),
        cli("rewind", session, "--last", "1", "--dry-run"),
    ]
    for done in printed:
        assert "\\x9b2J" in done.stdout
        assert not re.search("[\x1b\x07\x08\x9b\u202e]", done.stdout + done.stderr)
    exact = cli("messages", session, "--json")
    assert exact.stdout.isascii() and objects(exact)[0]["text"] == text


def test_protos_writes_the_contract(cli, tmp_path):
    def read(folder):
        return {path.relative_to(folder): path.read_text() for path in folder.rglob("*.proto")}

    cli("protos", tmp_path)
    assert read(tmp_path) == read(ROOT / "protos")


def test_client_commands_do_not_import_the_server_and_serve_is_found(cli):
    done = cli("agents", PYTHONPROFILEIMPORTTIME="1")
    assert "Says its input back." in done.stdout
    assert "runcontrol.client" in done.stderr and "runcontrol_server" not in done.stderr
    assert "Serve agents" in cli("serve", "--help").stdout
