import hashlib

import pytest

from runcontrol import Client, errors
from runcontrol_server.edges.auth.auth_file import AuthFile
from runcontrol_server.edges.auth.identity import digest_of
from tests.auth.support import SCRIPTED, replace, startup_error, token_of, write_callers
from tests.harness import eventually

TOKEN = token_of("private")


def is_let_in(server, name):
    with Client(server.address, token=token_of(name)) as client:
        try:
            return bool(client.list_agents())
        except errors.Unauthenticated:
            return False


def test_a_changed_file_takes_effect_and_a_broken_one_does_not(serve_agents, tmp_path):
    path = write_callers(tmp_path / "callers.toml", old={})
    server = serve_agents(SCRIPTED, "--auth-file", path, "--log-level", "debug")
    assert is_let_in(server, "old") and not is_let_in(server, "new")

    write_callers(path, new={"token_sha256": hashlib.sha256(token_of("new").encode()).hexdigest()})
    eventually(lambda: is_let_in(server, "new"))
    assert not is_let_in(server, "old")

    replace(path, f"[[caller]]\ntoken = {TOKEN}")
    eventually(lambda: is_let_in(server, "new") and "last good version" in server.log)
    assert is_let_in(server, "new")
    assert "The token is not known" in server.log
    assert token_of("") not in server.log


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        (f'name = "a"\ntoken = "{TOKEN}"\nreadonly = true', "unknown field `readonly`"),
        (f'name = "a"\ntoken = "{TOKEN}"\nread_only = "yes"', "Expected `bool`"),
        (f'name = "a"\ntoken = "{TOKEN}"\nuser_id = ""', "caller 1: user_id must be"),
        (f'name = "a"\ntoken = "{TOKEN}"\ntenant = "a\\u0000"', "caller 1: tenant must be"),
        (f'name = "a"\ntoken = "{TOKEN} "', "no spaces"),
        (f'name = "a"\ntoken_sha256 = "{TOKEN}"', "64 hexadecimal digits"),
        (f'name = "a"\ntoken = "{TOKEN}"\ncertificate = "b"', "exactly one of"),
        (f'name = "a"\ntoken = "{TOKEN}"\n[[caller]]\nname = "b"\ntoken = "{TOKEN}"', "caller 2: 'a' has"),
        (f'token = "{TOKEN}"', "missing required field `name`"),
        (f'name = "a"\ntoken = "{TOKEN}', "Unterminated string"),
        ('name = "a"\ntoken = "short"', "16 or more"),
        ('name = "a"', "exactly one of"),
    ],
)
def test_a_mistake_is_named_without_quoting_the_token(tmp_path, entry, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        AuthFile(replace(tmp_path / "callers.toml", f"[[caller]]\n{entry}"))
    assert TOKEN not in str(caught.value)


def test_a_server_does_not_start_on_a_broken_file(tmp_path):
    path = replace(tmp_path / "callers.toml", TOKEN)
    assert f"Cannot use {path}" in (line := startup_error(tmp_path, "--auth-file", path))
    assert TOKEN not in line


def test_a_byte_order_mark_and_crlf_are_taken(tmp_path):
    path = write_callers(tmp_path / "callers.toml", alice={})
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert AuthFile(path).find(digest_of(token_of("alice"))).name == "alice"
