import json
from pathlib import Path

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.harness import Api, new_id

HERE = Path(__file__).parent


def output(api, session, given, **fields):
    run = api.run(session or new_id(), json.dumps(given), **fields).run
    assert run.status == pb.RUN_STATUS_COMPLETED, run.failure
    return json.loads(run.output_json)


def do(api, session, *steps, **fields):
    """The result of each step. An empty `session` is a new one."""
    return output(api, session, steps, **fields)


@pytest.fixture(scope="package")
def server(new_ledger):
    with Server(f"{HERE}/agents.py:plain", f"{HERE}/agents.py:crashing", db=new_ledger()) as server:
        yield server


@pytest.fixture
def api(server):
    return Api(server.address, "plain")


@pytest.fixture
def ns():
    return [new_id()]
