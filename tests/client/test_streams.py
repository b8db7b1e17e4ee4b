"""Commands whose standard streams are closed or broken."""

import os
import subprocess

import pytest

from runcontrol import Client
from tests.client.support import COMMAND, environment, targets
from tests.harness import free_port


def in_a_shell(line, server, **options):
    command = ["sh", "-c", f'exec "$0" {line}', COMMAND]
    return subprocess.Popen(command, env=environment(server), text=True, **options)


def outcome(line, server):
    process = in_a_shell(line, server, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    return *process.communicate(), process.returncode


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run -a echo - <&-", "standard input is closed"),
        ("run -a echo - 0>/dev/null", "standard input cannot be read: Bad file descriptor"),
        ("run -a echo hi >&-", "standard output is closed"),
        ("agents --json >/dev/full", "standard output cannot be written: No space left on device"),
        ("--help >/dev/full", "standard output cannot be written: No space left on device"),
    ],
)
def test_the_error_names_the_stream(server, line, message):
    assert outcome(line, server)[1:] == (f"Error: {message}\n", 1)


@pytest.mark.parametrize("redirections", ["<&- 2>&-", "2>/dev/full"])
def test_a_run_needs_neither_standard_input_nor_standard_error(server, redirections):
    assert outcome(f"run -a echo hi {redirections}", server) == ("hi\n", "", 0)


def test_a_server_needs_none_of_the_three(server, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    (echo,) = (target for target in targets() if target.endswith(":echo"))
    with in_a_shell(f"serve {echo} --listen {address} <&- >&- 2>&-", server, cwd=tmp_path) as process:
        try:
            with Client(address, reconnect=60) as client:
                assert client.run("hi").text == "hi"
            assert {os.readlink(f"/proc/{process.pid}/fd/{number}") for number in range(3)} == {os.devnull}
        finally:
            process.terminate()
    assert process.returncode == 0
