import os
import pty
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from runcontrol import Client, errors
from runcontrol_server.contract.settings import Listen, Settings
from tests.auth.support import token_of, write_callers


def log_of_a_failure(folder, *options, terminal, token=None):
    (folder / "mine.py").write_text("def agent(run):\n    raise ValueError(run.input.text)\n")
    command = [
        sys.executable,
        "-m",
        "runcontrol",
        "serve",
        "mine.py:agent",
        "--listen",
        "0",
        "--workers",
        "1",
    ]
    # The variable that tells the workers must not count when it is inherited.
    env = {**os.environ, "RUNCONTROL_FULL_TRACEBACKS": "1"}
    ours, theirs = pty.openpty() if terminal else os.pipe()
    with ExitStack() as stack:
        log = stack.enter_context(open(ours, errors="replace"))
        server = stack.enter_context(
            subprocess.Popen([*command, *options], cwd=folder, env=env, stdout=subprocess.PIPE, stderr=theirs)
        )
        stack.callback(server.kill)
        os.close(theirs)
        client = stack.enter_context(Client(server.stdout.readline().decode().split()[-1], token=token))
        with pytest.raises(errors.RunFailed):
            client.run("my card is 4242")
        return next(line for line in log if "ValueError: " in line)


def test_only_an_open_server_on_a_terminal_shows_what_an_exception_says(tmp_path):
    assert "ValueError: my card is 4242" in log_of_a_failure(tmp_path, terminal=True)
    assert "ValueError: [...]" in log_of_a_failure(tmp_path, terminal=False)
    options = "--auth-file", write_callers(tmp_path / "callers.toml", ada={})
    assert "ValueError: [...]" in log_of_a_failure(tmp_path, *options, terminal=True, token=token_of("ada"))


def test_a_server_that_others_can_reach_or_that_has_credentials_is_not_a_developers():
    def is_local_and_open(**changes):
        local = {"listen": Listen.parse("0"), "http": Listen.parse("[::1]:0")}
        options = {**local, "auth_file": None, "jwks": "", "tls_client_ca": None, **changes}
        return Settings.is_local_and_open.fget(SimpleNamespace(**options))

    assert is_local_and_open() and is_local_and_open(http=None)
    for name in "listen", "http":
        assert not is_local_and_open(**{name: Listen.parse("0.0.0.0:0")})
    for name in "auth_file", "jwks", "tls_client_ca":
        assert not is_local_and_open(**{name: "file"})
