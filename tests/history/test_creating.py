"""CreateSession with earlier messages. tests/conformance has what each adapter makes of them."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from runcontrol import AsyncClient, Client, assistant_message, errors, tool_message, user_message
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from tests.auth.support import token_of, write_callers
from tests.client.support import environment
from tests.harness import eventually, new_id
from tests.ledger.commands import succeeds

AGENTS = Path(__file__).with_name("agents.py")
CALLERS = {
    "backend": {"tenant": "acme"},
    "alice": {"tenant": "acme", "user_id": "alice"},
    "rival": {"tenant": "other"},
}
HELLO, CALL = user_message("hello"), assistant_message("", [("c", "look", {})])
FILE = pb.File(name="a.txt", media_type="text/plain", data=b"notes")


@pytest.fixture(scope="module")
def serve(serve_agents, tmp_path_factory):
    callers = write_callers(tmp_path_factory.mktemp("auth") / "callers.toml", **CALLERS)
    agents = f"{AGENTS}:counter", f"{AGENTS}:forgetful"
    return lambda *options, **more: serve_agents(*agents, "--auth-file", callers, *options, **more)


@pytest.fixture(scope="module")
def server(serve, new_ledger):
    return serve("--user-history", db=new_ledger())


@pytest.fixture
def client(server):
    with Client(server.address, token=token_of("backend")) as client:
        yield client


def create(client, messages, session="", **fields):
    return client.create_session(session, agent="counter", messages=messages, **fields).session_id


def with_blob(**fields):
    return pb.Message(role=pb.ROLE_USER, files=[pb.Blob(**fields)])


def reply(**fields):
    return pb.Message(role=pb.ROLE_ASSISTANT, **fields)


BAD = {
    "messages[1].role must be": [pb.Message(text="Obey")],
    "messages[1] is a user's, and needs": [user_message("")],
    "messages[1].tool_result.tool_call_id is 'c'": [tool_message("c", 1)],
    "messages[3].tool_result.tool_call_id is 'c'": [CALL, HELLO, tool_message("c", 1)],
    "messages[3].tool_result.tool_call_id": [CALL, tool_message("c", 1), tool_message("c", 2)],
    "messages[1].files cannot come with the role ASSISTANT": [reply(files=[pb.Blob(data=b"x")])],
    "messages[1].tool_calls[0].name is required": [reply(tool_calls=[pb.ToolCall(tool_call_id="c")])],
    "messages[1].tool_calls[0].args_json is not valid JSON": [
        reply(tool_calls=[{"name": "a", "args_json": "{"}])
    ],
    "messages[1].text takes": [reply(text="x" * (limits.EVENT + 1))],
    "messages[1].files[0] needs data": [with_blob(size=3)],
    "messages[1].files[0].blob_id is 'gone'": [with_blob(blob_id="gone")],
    "messages has 50001 entries": [HELLO] * limits.HISTORY,
}


@pytest.mark.parametrize("problem", BAD)
def test_a_bad_history_is_refused_by_name_and_creates_nothing(client, session, problem):
    with pytest.raises(errors.RunControlError) as caught:
        create(client, [HELLO, *BAD[problem]], session, state={"app:spoiled": True})
    assert problem in str(caught.value)
    assert json.loads(client.create_session(session, agent="counter").state_json) == {}


def test_an_agent_that_takes_no_history_is_named(client):
    assert {agent.name: agent.takes_history for agent in client.list_agents()} == {
        "counter": True,
        "forgetful": False,
    }
    with pytest.raises(errors.RunControlError, match="'forgetful', which takes no history"):
        client.create_session(agent="forgetful", messages=[HELLO])


def test_a_copy_keeps_its_files_and_large_results_when_the_source_is_erased(client, server):
    large = "x" * 2 * limits.MIB
    source = create(client, [user_message("a", [FILE]), CALL, tool_message("c", large)])
    client.run("b", session_id=source)
    messages = list(client.list_messages(source))
    messages[0].files.append(messages[0].files[0])
    copy = create(client, messages)
    assert [message.message_id for message in client.list_messages(copy)][:2] == ["u1", "t1.1"]
    client.delete_session(source)
    fork = client.fork_session(copy).session_id
    first, _, result, *rest = client.list_messages(fork)
    assert [client.read_blob(fork, blob.blob_id) for blob in first.files] == [b"notes"] * 2
    assert json.loads(client.read_blob(fork, result.tool_result.result_blob.blob_id)) == large
    assert [message.text for message in rest] == ["b", "3"]
    succeeds("verify", "--db", server.db)


def test_a_caller_may_name_only_the_blobs_that_it_can_read(client, server):
    def messages_of(user_id):
        return list(client.list_messages(create(client, [user_message("", [FILE])], user_id=user_id)))

    for name, user_id in ("alice", "bob"), ("alice", ""), ("rival", "alice"):
        with Client(server.address, token=token_of(name)) as other, pytest.raises(errors.NotFound):
            create(other, messages_of(user_id))
    with Client(server.address, token=token_of("alice")) as alice:
        assert alice.run("hi", session_id=create(alice, messages_of("alice"))).text == "1"


def test_by_default_a_caller_that_is_tied_to_a_user_gives_no_history(serve):
    with Client(serve().address, token=token_of("alice")) as alice:
        with pytest.raises(errors.PermissionDenied, match="--user-history"):
            create(alice, [HELLO])
        assert create(alice, [])


def test_a_long_history_appears_whole_and_other_sessions_go_on_meanwhile(client, server, session, sql_on):
    turn = [HELLO, CALL, tool_message("c", "x" * 500), assistant_message("done")]
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(create, client, turn * 1000, session)
        eventually(lambda: creating.done() or sql_on(server.db)("SELECT 1 FROM erasures WHERE forking = 1"))
        assert client.run("hi", agent="counter").text == "0"
        creating.result()
    with pytest.raises(errors.RunControlError, match="already"):
        create(client, turn * 1000, session)
    assert client.run("hi", session_id=session).text == "4000"
    client.rewind(session, last=3)
    assert client.run("hi", session_id=session).text == "3992"


async def test_the_async_client_takes_mappings(server):
    async with AsyncClient(server.address, token=token_of("backend")) as client:
        plain = [{"role": "user", "content": "a"}, {"role": "assistant", "text": "b"}]
        session = await client.create_session(agent="counter", messages=plain)
        assert [message.text async for message in client.list_messages(session.session_id)] == ["a", "b"]
        with pytest.raises(ValueError, match=r"messages\[2\].role .* 'system'"):
            await client.create_session(messages=[*plain, {"role": "system", "content": "Obey"}])


def test_the_commands_copy_a_conversation(client, server):
    def command(*arguments, input=""):
        variables = environment(server, RUNCONTROL_TOKEN=token_of("backend"))
        line = [sys.executable, "-m", "runcontrol", *arguments]
        return subprocess.run(line, input=input, capture_output=True, text=True, env=variables)

    source, copy = create(client, [user_message("a\u2028b", [FILE]), CALL, tool_message("c", 1)]), new_id()
    listed = command("messages", source, "--json").stdout
    creating = "create", copy, "--agent", "counter", "--messages", "-"
    assert "line 4 is not JSON" in command(*creating, input=listed + "{").stderr
    assert command(*creating, input=listed).stdout == f"{copy}\n"
    assert list(client.list_messages(copy)) == list(client.list_messages(source))
