"""What workers get from the template that they are forked from, and what each must have for itself."""

import json
import signal
import sys

import psutil
import pytest
from grpc_health.v1 import health_pb2

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.acts import descendants, gone, template_of, workers_of
from tests.core.conftest import SCRIPTED
from tests.harness import Api, eventually, free_port, health, new_id
from tests.workers.conftest import waiting_run

AGENT = """
import os, sys
IMPORTED_BY = os.getpid()
{module}

def agent(run):
    return dict(own_import=IMPORTED_BY == os.getpid(), value=eval(run.input.text))
"""
HAZARDS = {
    "thread": "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "database": "import sqlite3; db = sqlite3.connect(__file__ + '.db'); db.execute('VACUUM')",
    "socket": "import socket; pair = socket.socketpair()",
    "process": "import subprocess; child = subprocess.Popen(['sleep', '600'])",
    "lock": "import multiprocessing; lock = multiprocessing.Lock()",
    "generator": "import random; generator = random.Random()",
    "task": "import asyncio; task = asyncio.get_event_loop().create_task(asyncio.sleep(600))",
}
HARMLESS = {
    "log": "import logging; handler = logging.FileHandler(__file__ + '.log')",
    "loop": "import asyncio; loop = asyncio.get_event_loop(); asyncio.run(asyncio.sleep(0))",
    "tracer": "from opentelemetry.sdk.trace.export import *; spans = BatchSpanProcessor(SpanExporter())",
    "large": "data = b'x' * (200 << 20)",
}


def write_agent(folder, name, module=""):
    (folder / f"{name}_agent.py").write_text(AGENT.format(module=module))
    return f"{name}={folder}/{name}_agent.py:agent"


def evaluate(api, expression, agent=""):
    return json.loads(api.run(new_id(), expression, agent=agent).run.output_json)


def in_a_new_worker(server, expression):
    """A run that holds each of the existing workers makes sure of that."""
    api, earlier = Api(server.address), {worker.pid for worker in workers_of(server)}
    holders = []
    while not holders or holders[-1] in earlier:
        stream = api.start(
            new_id(), f"[run.emit('pid', os.getpid()), os.getpid() in {earlier} and run.signal.wait()]"
        )
        holders.append(int(stream.until("custom").custom.value_json))
    stream.finish()
    return json.loads(api.run(stream.session_id, expression).run.output_json)["value"]


@pytest.fixture(scope="module")
def server(serve_agents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    return serve_agents(*(write_agent(folder, name, module) for name, module in (HAZARDS | HARMLESS).items()))


@pytest.mark.parametrize("name", HAZARDS)
def test_an_import_that_a_fork_would_break_is_done_by_each_worker(server, api, name):
    assert evaluate(api, "1", name)["own_import"]
    assert f"{name}_agent.py:agent': its import " in server.log


@pytest.mark.parametrize("name", HARMLESS)
def test_any_other_is_done_once(api, name):
    assert not evaluate(api, "1", name)["own_import"]


def test_what_an_agent_loads_at_import_is_not_paid_for_by_each_worker(api):
    answer = evaluate(api, "[os.getpid(), data.count(b'x') >> 20]", "large")
    worker, mebibytes = answer["value"]
    assert mebibytes == 200 and psutil.Process(worker).memory_full_info().uss < 50 << 20


def test_the_loop_that_an_agent_kept_at_import_is_the_one_that_runs(api):
    assert evaluate(api, "loop.is_running()", "loop")["value"]


def test_later_workers_have_the_libraries_that_earlier_ones_imported_but_no_other_code(tmp_path):
    (tmp_path / "written_by_a_run.py").touch()
    names = ["wave", "tenacity", "written_by_a_run"]
    with Server(write_agent(tmp_path, "lazy")) as server:
        evaluate(Api(server.address), f"[bool(__import__(name)) for name in {names}]")
        assert in_a_new_worker(server, f"[name in sys.modules for name in {names}]") == [True, True, False]


def test_a_library_that_a_run_has_set_a_variable_for_is_not_taken_over(tmp_path):
    with Server(write_agent(tmp_path, "lazy")) as server:
        evaluate(Api(server.address), "[os.environ.update(FOR_WAVE='1'), bool(__import__('wave'))]")
        assert not in_a_new_worker(server, "'wave' in sys.modules")


def test_an_import_that_works_only_once_stops_start_up(tmp_path):
    module = f"import socket; taken = socket.create_server(('127.0.0.1', {free_port()}))"
    with pytest.raises(RuntimeError, match=r"A second worker cannot start\. .*already in use"):
        Server(write_agent(tmp_path, "listening", module))


def test_a_library_that_starts_a_thread_is_kept_out_of_the_template(tmp_path):
    packages = tmp_path / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    packages.mkdir(parents=True)
    (packages / "threaded.py").write_text(HAZARDS["thread"])
    (packages / "quiet.py").touch()
    env = {"PYTHONUSERBASE": str(tmp_path), "PYTHONPATH": str(packages)}
    with Server(write_agent(tmp_path, "lazy"), env=env) as server:
        evaluate(Api(server.address), "[bool(__import__(name)) for name in ('quiet', 'threaded')]")
        assert in_a_new_worker(server, "[name in sys.modules for name in ('quiet', 'threaded')]") == [
            True,
            False,
        ]


@pytest.mark.parametrize("hazard", ["", HAZARDS["thread"]])
def test_an_edit_reaches_no_worker_until_the_server_starts_again(tmp_path, hazard):
    def write(version):
        (tmp_path / "early.py").write_text(f"VERSION = {version}")
        (tmp_path / "late.py").write_text(f"VERSION = {version}")
        return write_agent(tmp_path, "edited", f"import early; VERSION = {version}\n{hazard}")

    versions = "[VERSION, early.VERSION, __import__('late').VERSION]"
    with Server(write(1)) as server:
        write(22)
        assert in_a_new_worker(server, versions) == [1, 1, 1]
        workers = workers_of(server)
        for process in template_of(server), *workers:
            process.kill()
        eventually(lambda: "A worker died" in server.log and all(gone(worker.pid) for worker in workers))
        assert eventually(lambda: Api(server.address).run(new_id(), versions).run.output_json).endswith(
            "[1,1,1]}"
        )
        server.stop()
        server.start()
        assert evaluate(Api(server.address), versions)["value"] == [22, 22, 22]


def test_runs_outlive_the_template_and_still_end_with_the_server(tmp_path):
    with Server(SCRIPTED) as server:
        api = Api(server.address)
        survivor, doomed = waiting_run(api, tmp_path / "go"), waiting_run(api, tmp_path / "never")
        template_of(server).kill()
        later = [waiting_run(api, tmp_path / "go") for _ in range(3)]
        (tmp_path / "go").touch()
        assert {stream.finish().status for stream in (survivor, *later)} == {pb.RUN_STATUS_COMPLETED}
        processes = descendants(server)
        assert doomed.worker in [process.pid for process in processes]
        server.stop(signal.SIGKILL)
        eventually(lambda: all(gone(process.pid) for process in processes))


def test_workers_that_cannot_start_show_in_health_and_recover(tmp_path):
    broken = tmp_path / "broken"
    with Server(
        write_agent(tmp_path, "fragile", f"assert not os.path.exists({str(broken)!r})\n{HAZARDS['thread']}")
    ) as server:
        api = Api(server.address)
        broken.touch()
        for worker in workers_of(server):
            worker.kill()
        eventually(lambda: health(api) == health_pb2.HealthCheckResponse.NOT_SERVING)
        assert api.run(new_id(), "1").run.failure.code == "WORKER_LOST"
        broken.unlink()
        eventually(lambda: health(api) == health_pb2.HealthCheckResponse.SERVING)
        assert evaluate(api, "1")["value"] == 1
        assert server.log.count("AssertionError") < 20


def test_a_worker_that_hangs_in_its_import_is_replaced(tmp_path):
    hang = tmp_path / "hang"
    module = f"import time; time.sleep(600 * os.path.exists({str(hang)!r}))\n{HAZARDS['thread']}"
    with Server(write_agent(tmp_path, "stuck", module)) as server:
        hang.touch()
        for worker in workers_of(server):
            worker.kill()
        eventually(lambda: "hangs while importing" in server.log, 150)
        hang.unlink()
        assert evaluate(Api(server.address), "1")["value"] == 1
