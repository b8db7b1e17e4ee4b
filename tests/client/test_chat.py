"""`runcontrol chat`, through a real terminal."""

import os
import pty
import select
import subprocess
import sys

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from tests.client.support import COMMAND, environment
from tests.harness import eventually

# Opening a terminal makes it the controlling one of a new session, so that it turns ^C into SIGINT.
_ON_TERMINAL = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    def __init__(self, arguments, env):
        self._fd, far_end = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-Sc", _ON_TERMINAL, COMMAND, *arguments], stdin=far_end, env=env
        )
        os.close(far_end)
        self.screen = b""
        self._seen = 0

    def expect(self, *texts):
        for text in map(str.encode, texts):
            while (found := self.screen.find(text, self._seen)) < 0:
                assert select.select([self._fd], [], [], 30)[0], f"no {text} in {self.screen}"
                self.screen += os.read(self._fd, 65536)
            self._seen = found + len(text)

    def type(self, keys, *expected):
        os.write(self._fd, keys.encode())
        self.expect(*expected)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)


@pytest.fixture
def terminal(server, request):
    def terminal(*arguments):
        opened = Terminal(arguments, environment(server, TERM="dumb"))
        request.addfinalizer(opened.close)
        return opened

    return terminal


@pytest.fixture
def said(control, session):
    return lambda: [
        message.text for message in control.list_messages(session) if message.role == pb.ROLE_USER
    ]


def test_ctrl_c_stops_the_run_and_the_chat_goes_on(terminal, gate, session, said):
    chat = terminal("chat", "-a", "gated", "-s", session)
    chat.expect("> ")
    chat.type(f"{gate.text}\n", "before ")
    chat.type("\x03", "cancelled", "> ")
    assert gate.agent_stopped
    chat.type("/undo\n", "Rewound 1 run.", "> ")
    assert said() == []
    gate.open()
    chat.type(f"{gate.text}\n", "before after", "> ")
    chat.type("\x04", f"--session {session}")
    assert chat.process.wait() == 0


def test_undo_redo_edit_and_retry_change_the_conversation(terminal, control, session, said):
    control.run("earlier", agent="echo", session_id=session)
    chat = terminal("chat", "-s", session)
    chat.expect("earlier", "> ")
    for keys, conversation in [
        ("//two", ["earlier", "/two"]),
        ("/undo 2", []),
        ("/undo", []),
        ("/redo", ["earlier", "/two"]),
        ("/edit three", ["earlier", "three"]),
        ("/retry", ["earlier", "three"]),
        ("/nonsense", ["earlier", "three"]),
    ]:
        chat.type(f"{keys}\n", "\n> ")
        assert said() == conversation, keys
    assert len(list(control.list_runs(session, include_rewound=True))) == 4


def test_a_run_is_paused_and_goes_on_at_proceed(terminal, gate):
    chat = terminal("chat", "-a", "builder")
    chat.expect("> ")
    chat.type(f"{gate.text}\n", "→ build")
    chat.type("/undo\n", "cannot do /undo while the agent works")
    chat.type("/pause\n", "stops after this step")
    gate.open()
    chat.expect("← succeeded", "cancelled", "with: /proceed", "> ")
    assert b"deploy" not in chat.screen
    chat.type("/proceed\n", "→ deploy", "It is live.", "> ")
    chat.type("/proceed\n", "NOTHING_TO_PROCEED", "> ")
    assert len(gate.builds) == 1


def test_lines_typed_while_the_agent_works_steer_it_in_order(terminal, control, gate, session, said):
    chat = terminal("chat", "-a", "builder", "-s", session)
    chat.expect("> ")
    chat.type(f"{gate.text}\n", "→ build")
    chat.type("use staging\n\nand hurry\n", "stops after this step")
    eventually(lambda: len(control.get_session(session).queued_run_ids) == 2)
    gate.open()
    chat.expect("← succeeded", "Noted: and hurry", "> ")
    assert said() == [gate.text, "use staging", "and hurry"] and b"deploy" not in chat.screen


def test_approvals_are_asked_for(terminal, control, session):
    chat = terminal("chat", "-a", "payer", "-s", session)
    chat.expect("> ")
    chat.type("go\n", 'pay({"amount":5})', "Run it?")
    chat.type("\n", "Run it?")
    chat.type("y\n", "paid 5", "> ")
    chat.type("go\ny\n", "Run it?")  # An answer typed ahead of the question does not count.
    chat.type("n\n", "not paid\r", "> ")
    chat.type("go\n", "Run it?")
    chat.type("No, ask Finance\n", "not paid: ask Finance", "> ")
    chat.type("go\n", "Run it?")
    chat.type("e\n", "JSON: ")
    chat.type('{"amount": 8}\n', "paid 8", "> ")
    chat.type("go\n", "Run it?")
    chat.type("d\n", "declined", "> ")
    assert not control.get_session(session).open_interrupts


def test_a_refused_answer_is_asked_for_again_and_a_secret_is_not_shown(terminal):
    chat = terminal("chat", "-a", "asker")
    chat.expect("> ")
    chat.type("go\n", "How many?", "declines): ")
    chat.type("3\n", "RESUME_PAYLOAD_INVALID", "declines): ")
    chat.type("12\n", "got 2 characters", "> ")
    chat.type("secret\n", "Password?", "declines): ")
    chat.type("hunter2\n", "got 7 characters")
    assert b"hunter2" not in chat.screen


def test_resume_asks_at_a_terminal(terminal, control):
    prompt = terminal("resume", control.run("go", agent="payer").session_id)
    prompt.expect("Run it?")
    prompt.type("y\n", "paid 5")
    assert prompt.process.wait() == 0


def test_a_piped_script_may_have_a_byte_order_mark_and_crlf(cli, session, said):
    cli("chat", "-a", "echo", "-s", session, input="\ufeffone\r\ntwo\r\n")
    assert said() == ["one", "two"]


def test_a_piped_script_ends_at_a_run_that_fails(cli, session, said):
    cli("chat", "-a", "broken", "-s", session, input="one\ntwo\n", code=1)
    assert said() == ["one"]
