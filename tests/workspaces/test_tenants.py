from runcontrol import Client
from runcontrol.v1 import run_control_pb2 as rpc
from tests.auth.support import token_of, write_callers
from tests.harness import Api
from tests.workspaces.support import AGENT


def test_tenants_with_the_same_session_id_have_their_own_files(serve_agents, tmp_path):
    # These two names look alike in a folder's name.
    callers = write_callers(tmp_path / "callers.toml", one={"tenant": "a/b"}, two={"tenant": "a_b"})
    server = serve_agents(AGENT, "--auth-file", callers, "--workspaces", tmp_path / "workspaces")
    for name in "one", "two":
        with Client(server.address, token=token_of(name)) as client:
            assert client.run(f"ls; touch {name}", session_id="same").text == ""
        credential = [("authorization", f"Bearer {token_of(name)}")]
        listed = Api(server.address).stub.ListFiles(
            rpc.ListFilesRequest(session_id="same"), metadata=credential
        )
        assert [file.path for file in listed.files] == [name]
