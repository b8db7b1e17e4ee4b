"""A run that takes too much memory fails alone, and the kernel never has to choose."""

from urllib.request import urlopen

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.system.memory import Allowance
from runcontrol_server.testing import Server
from tests.cgroup import memory_limit
from tests.harness import AGENTS, Api, eventually, free_port, new_id

HUNGRY = f"{AGENTS}/hungry.py:agent"


def holding(api, way, mebibytes, file):
    stream = api.start(new_id(), f"{way} {mebibytes} {file}")
    stream.until("text_delta")
    return stream


@pytest.mark.parametrize("way", ["itself", "child"])
def test_a_run_past_its_limit_fails_alone_but_memory_that_forks_share_counts_once(tmp_path, way):
    with Server(HUNGRY, "--max-run-memory", "100") as server:
        api = Api(server.address)
        bystander = holding(api, "forks", 50, tmp_path / "go")
        failure = api.run(new_id(), f"{way} 150 {tmp_path}/never").run.failure
        assert (failure.code, "memory limit of 100 MiB" in failure.message) == ("LIMIT_EXCEEDED", True)
        (tmp_path / "go").touch()
        assert bystander.finish().status == pb.RUN_STATUS_COMPLETED


@pytest.fixture
def container():
    with memory_limit(512) as cgroup:
        with cgroup.entered():
            server = Server(HUNGRY, "--max-run-memory", "10000")
        with server:
            yield server
            assert cgroup.kills_by_the_kernel == 0


@pytest.mark.parametrize("way", ["itself", "child"])
def test_a_run_that_would_fill_the_container_fails_alone(container, tmp_path, way):
    api = Api(container.address)
    bystanders = [holding(api, "itself", 10, tmp_path / "go") for _ in range(2)]
    failure = api.run(new_id(), f"{way} 2000 {tmp_path}/never").run.failure
    assert (failure.code, "out of its 512 MiB" in failure.message) == ("LIMIT_EXCEEDED", True)
    (tmp_path / "go").touch()
    assert {stream.finish().status for stream in bystanders} == {pb.RUN_STATUS_COMPLETED}


def test_a_burst_that_does_not_fit_queues_and_completes(container, tmp_path):
    api = Api(container.address)
    streams = [api.start(new_id(), f"itself 15 {tmp_path}/go") for _ in range(60)]
    eventually(lambda: "Give the server more than its 512 MiB" in container.log)
    (tmp_path / "go").touch()
    assert {stream.finish().status for stream in streams} == {pb.RUN_STATUS_COMPLETED}
    assert container.log.count("Runs are queued") == 1


def test_runs_that_wait_because_workers_prove_larger_than_expected_are_reported(tmp_path):
    """By the first guess at a worker's size, all of these runs fit."""
    port = free_port()
    with memory_limit(2048) as cgroup:
        with cgroup.entered():
            server = Server(HUNGRY, "--metrics", str(port))
        with server:
            api = Api(server.address)
            streams = [api.start(new_id(), f"itself 120 {tmp_path}/go") for _ in range(14)]
            eventually(lambda: "Runs are queued" in server.log)
            assert (
                "runcontrol_runs_without_worker 0.0"
                not in urlopen(f"http://127.0.0.1:{port}").read().decode()
            )
            (tmp_path / "go").touch()
            assert {stream.finish().status for stream in streams} == {pb.RUN_STATUS_COMPLETED}


def test_the_tightest_limit_above_a_version_2_cgroup_counts(tmp_path):
    """A machine may have only version 1, so these files stand in for the kernel's."""
    files = {
        "proc/meminfo": "MemTotal:  8000000 kB\nMemAvailable:  6000000 kB\nSwapFree:  0 kB\n",
        "proc/self/cgroup": "0::/pod/container\n",
        "proc/self/mountinfo": f"30 25 0:26 / {tmp_path}/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
        "cgroup/pod/container/memory.max": "max\n",
        "cgroup/pod/memory.max": "1000\n",
        "cgroup/pod/memory.current": "900\n",
        "cgroup/pod/memory.stat": "anon 600\nfile 300\ninactive_file 200\nactive_file 50\nshmem 50\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    memory = Allowance(tmp_path / "proc")
    assert (memory.limit, memory.free()) == (1000, 350)
