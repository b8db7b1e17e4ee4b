"""What people give the command, and what their stores hold."""

import os
import pickle
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from tests.harness import free_port
from tests.importing.stores import restore
from tests.importing.written import append, call, event, response
from tests.ledger.commands import fails, succeeds


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    home = tmp_path / "my agents" / "team" / "shop" / ".adk"
    home.mkdir(parents=True)
    shutil.copy(append(home / "session.db", "s", [event("i", "user", "hello")]), "my.db")
    return tmp_path


@pytest.mark.parametrize(
    "uri",
    [
        "my.db",
        "~/my.db",
        "sqlite:///my.db",
        "sqlite:///./my.db",
        "sqlite://./my.db",
        "sqlite:///{here}/my.db",
        "sqlite+aiosqlite:///my.db?timeout=5",
        "sqlite:///my%20agents/team/shop/.adk/session.db",
        ".",
        "my agents",
        "my agents/team/shop/",
        "my agents/team/shop/.adk",
    ],
)
def test_a_store_is_found(uri, here):
    assert "Would import 1 event as 1 run" in succeeds("import-adk", uri.format(here=here), "--dry-run")
    assert not list(here.glob("runcontrol.db*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sqlite:///missing.db"], "There is no file or folder missing.db"),
        (["memory://"], "in the memory of ADK's process"),
        (["sqlite:///:memory:"], "in the memory of ADK's process"),
        (["agentengine://123"], "not from agentengine://"),
        (["mysql+aiomysql://ann:secret@127.0.0.1/adk"], "not from mysql+aiomysql://"),
        (
            ["postgresql://ann:secret@127.0.0.1:{port}/adk"],
            "The database 'adk' at 127.0.0.1:{port} cannot be read",
        ),
        (["postgresql://ann:my@secret@127.0.0.1:{port}/adk"], "Percent-encode"),
        (["empty"], "There is no .adk/session.db in empty"),
        (["notes.txt"], "notes.txt cannot be read: file is not a database"),
        (["blank.db"], "blank.db is not one of ADK's session stores"),
        (["my.db", "--artifacts", "missing"], "There is no folder missing"),
        (["my.db", "--artifacts", "my agents"], "has none of ADK's artifacts"),
        (["my.db", "--artifacts", "memory://"], "a folder, a file:/// URI or a gs:// bucket"),
        (["my.db", "--tenant", ""], "a tenant must be printable text"),
        (["my.db", "--db", "my.db"], "my.db"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(arguments, message, here):
    (here / "empty").mkdir()
    (here / "notes.txt").write_text("some notes " * 20)
    (here / "blank.db").touch()
    before, port = {path: path.is_file() and path.read_bytes() for path in here.rglob("*")}, free_port()
    output = fails("import-adk", *(argument.format(port=port) for argument in arguments))
    assert message.format(port=port) in output and "secret" not in output
    assert {path: path.is_file() and path.read_bytes() for path in here.rglob("*")} == before


@pytest.mark.parametrize("early", [False, True])
def test_artifacts_elsewhere_can_be_added_later(early, tenant, tmp_path):
    restore("1.40.0-sqlite", tmp_path)
    folder = shutil.move(tmp_path / "shop/.adk/artifacts", tmp_path / "my files")
    tenant.take(tmp_path)
    assert not tenant.session("shop/di/files").artifacts
    assert "1 updated" in tenant.take(
        tmp_path, "--artifacts", (folder / "apps/shop" if early else folder).as_uri()
    )
    names = [artifact.name for artifact in tenant.session("shop/di/files").artifacts]
    assert names == ["notes.txt", "up.csv", "user:profile.txt"]


def test_sessions_that_cannot_be_read_or_held_are_named_and_skipped(tenant, tmp_path):
    source = tmp_path / "adk.db"
    for id in "good", "broken", "bad\x1b[2Jname":
        append(source, id, [event("i", "user", "hello"), event("i", "shop", "private words")])
    append(source, "long", [event("i", "user", "hello"), event("j", "user", "x" * 2**22)])
    append(source, "heavy", [], cart="x" * 2**22)
    with closing(sqlite3.connect(source)) as connection, connection:
        connection.execute(
            "UPDATE events SET event_data = substr(event_data, 1, 50) WHERE session_id = 'broken'"
        )
    for options in ["--dry-run"], []:
        output = tenant.take(source, *options, status=1)
        assert "Skipped session 'shop/ann/broken': ADK cannot read it: Invalid JSON" in output
        assert "bad\\x1b[2Jname': its id has a control character" in output
        assert "'shop/ann/long': run 'j' has a message, call or change of state of over 3 MiB" in output
        assert "'shop/ann/heavy': its state takes" in output
        assert "1 new session, 0 updated, 0 unchanged, 4 skipped" in output and "private" not in output
    assert [session.session_id for session in tenant.ListSessions().sessions] == ["shop/ann/good"]


def test_a_pickle_that_is_not_adks_is_not_run_and_spoils_only_its_session(tenant, tmp_path):
    class Surprise:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    source = restore("1.18.0-database", tmp_path)
    with closing(sqlite3.connect(source.removeprefix("sqlite:///"))) as connection, connection:
        connection.execute(
            "UPDATE events SET actions = ? WHERE session_id = 'denied'", [pickle.dumps(Surprise())]
        )
    output = tenant.take(source, status=1)
    assert "Skipped session 'shop/cy/denied'" in output and "14 new sessions" in output
    assert not (tmp_path / "ran").exists()


def test_the_first_schema_has_local_times(tenant, provider, tmp_path, monkeypatch):
    source = restore("1.18.0-database", tmp_path)
    with closing(sqlite3.connect(source.removeprefix("sqlite:///"))) as connection, connection:
        connection.execute(
            "UPDATE events SET timestamp = datetime(substr(timestamp, 1, 19), '+9 hours')"
            " || substr(timestamp, 20)"
        )
    try:
        monkeypatch.setenv("TZ", "JST-9")
        time.tzset()
        tenant.take(source)
    finally:
        monkeypatch.undo()
        time.tzset()
    tenant.run("shop/di/compacted", "next")
    prompt = str(provider.requests[-1].entries)
    assert "In short" in prompt and "volcanoes" not in prompt


def test_state_is_adks_even_where_no_event_explains_it(tenant, tmp_path):
    changes = {"state_delta": {"merged": {"a": 1}, "removed": None, "user:city": "Rome"}}
    source = append(tmp_path / "adk.db", "s", [event("i", "user", "hello", actions=changes)])
    append(source, "deleted", [], user="bob", **{"user:tier": "first", "app:sale": 1})
    with closing(sqlite3.connect(source)) as connection, connection:
        connection.execute("""UPDATE sessions SET state = '{"merged": {"a": 1, "b": 2}}'""")
        connection.execute("""UPDATE user_states SET state = '{"city": "Oslo"}' WHERE user_id = 'ann'""")
        connection.execute("DELETE FROM sessions WHERE id = 'deleted'")
    tenant.take(source)
    assert tenant.state("shop/ann/s") == {"merged": {"a": 1, "b": 2}, "user:city": "Oslo", "app:sale": 1}
    tenant.CreateSession(session_id="new", agent="shop", user_id="bob")
    assert tenant.state("new") == {"user:tier": "first", "app:sale": 1}


def test_credentials_stay_out_of_the_ledger(tmp_path):
    credential = {"authType": "oauth2", "oauth2": {"accessToken": "token-from-the-user"}}
    cached = {"user:key": {"auth_type": "apiKey", "api_key": "token-in-the-state"}, "cart": "visible-apples"}
    request = call("r", "adk_request_credential", functionCallId="c", authConfig={})
    events = [
        event("i", "user", "log in"),
        event("i", "shop", call("c", "mail")),
        event("i", "shop", request, long_running_tool_ids={"r"}),
        event("j", "user", response("r", "adk_request_credential", exchangedAuthCredential=credential)),
        event(
            "j", "shop", response("c", "mail", used="token-from-the-user"), actions={"state_delta": cached}
        ),
    ]
    succeeds("import-adk", append(tmp_path / "adk.db", "s", events), "--db", tmp_path / "ledger.db")
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*"))
    assert b"visible-apples" in stored and b"token-" not in stored
