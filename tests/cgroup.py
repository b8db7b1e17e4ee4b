"""A memory limit such as a container has, for a server and all that it starts."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.harness import eventually, new_id


class Cgroup:
    def __init__(self, folder, version):
        self.folder, self.version = folder, version

    @contextmanager
    def entered(self):
        """What this process starts within the block stays in the group. Its own memory is not moved."""
        (self.folder / "cgroup.procs").write_text(str(os.getpid()))
        try:
            yield
        finally:
            (self.folder.parent / "cgroup.procs").write_text(str(os.getpid()))

    @property
    def kills_by_the_kernel(self):
        text = (self.folder / ("memory.oom_control" if self.version == 1 else "memory.events")).read_text()
        return int(dict(line.split() for line in text.splitlines())["oom_kill"])


@contextmanager
def memory_limit(mebibytes):
    """A new cgroup below this process's own. Without the right to make one, a test is skipped outside CI."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    version = 1 if "memory" in paths else 2
    own = f"/sys/fs/cgroup/memory{paths['memory']}" if version == 1 else f"/sys/fs/cgroup{paths['']}"
    folder = Path(own, f"runcontrol-{new_id()}")
    limit = folder / ("memory.limit_in_bytes" if version == 1 else "memory.max")
    try:
        folder.mkdir()
        limit.write_text(str(mebibytes << 20))
    except OSError as error:
        if folder.exists():
            folder.rmdir()
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no memory cgroup can be made: {error}")
    try:
        yield Cgroup(folder, version)
    finally:
        eventually(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()
