import os
import stat
import subprocess
from pathlib import Path

from runcontrol.v1 import ledger_pb2 as pb
from tests.harness import Api, new_id

HERE = Path(__file__).parent
AGENT = f"{HERE / 'agents.py'}:agent"
GIT = "git -c user.name=a -c user.email=a@example.com -c maintenance.auto=false"


def picture(folder, prefix=b""):
    """All that a snapshot is to hold: the mode and the content or target, by path."""
    found = {}
    for item in os.scandir(os.fsencode(folder)):
        mode, path = item.stat(follow_symlinks=False).st_mode, prefix + item.name
        if stat.S_ISDIR(mode):
            found |= {path: (mode, b""), **picture(item.path, path + b"/")}
        elif stat.S_ISLNK(mode):
            found[path] = mode, os.readlink(item.path)
        elif stat.S_ISREG(mode):
            found[path] = mode, Path(os.fsdecode(item.path)).read_bytes()
    return found


def summary(changes):
    """Such as "+new -old ~changed !kept"."""
    signs = {(False, True): "+", (True, False): "-", (True, True): "~"}
    return " ".join(
        ("!" if each.kept else signs[each.HasField("before"), each.HasField("after")]) + each.path
        for each in changes
    )


class Desk:
    """One session at one server, with its folder on that server's disk."""

    def __init__(self, server, disk, session=None, agent="agent"):
        self.server, self.disk, self.session = server, disk, session or new_id()
        self.api = Api(server.address, agent)

    @property
    def home(self):
        (home,) = self.disk.glob(f"{self.session}.*")
        return home

    @property
    def folder(self):
        return self.home / "files"

    def picture(self):
        return picture(self.folder)

    def texts(self):
        found = self.picture().items()
        return {path.decode(): data.decode().strip() for path, (mode, data) in found if stat.S_ISREG(mode)}

    def person(self, command):
        return subprocess.check_output(["bash", "-ec", command], cwd=self.folder, text=True)

    def run(self, *lines, **fields):
        run = self.api.run(self.session, "\n".join(lines), **fields).run
        assert run.status == pb.RUN_STATUS_COMPLETED, (run.failure, self.server.log[-3000:])
        return run.run_id

    def hang(self, *lines, **fields):
        stream = self.api.start(self.session, "\n".join(lines), **fields)
        stream.until("custom")
        return stream

    def rewind(self, **fields):
        rewound = self.api.Rewind(session_id=self.session, **fields).rewound
        assert not rewound.files_error, self.server.log[-3000:]
        return summary(rewound.files)

    def fork(self, **fields):
        forked = self.api.ForkSession(session_id=self.session, new_session_id=new_id(), **fields).session
        return Desk(self.server, self.disk, forked.session_id, self.api.agent)

    def listed(self, **fields):
        found, token = [], ""
        while True:
            page = self.api.ListFiles(session_id=self.session, page_token=token, **fields)
            found += page.files
            if not (token := page.next_page_token):
                return found

    def read(self, **fields):
        return b"".join(part.data for part in self.api.ReadFile(session_id=self.session, **fields))

    def stored(self, **fields):
        """The same as `picture`, from the ledger."""
        kinds = {
            pb.FILE_KIND_FILE: stat.S_IFREG,
            pb.FILE_KIND_FOLDER: stat.S_IFDIR,
            pb.FILE_KIND_LINK: stat.S_IFLNK,
        }
        found = {}
        for file in self.listed(**fields):
            path = file.raw_path or file.path.encode()
            data = self.read(raw_path=path, **fields) if file.size else file.link_target.encode()
            found[path] = kinds[file.kind] | file.mode, data
        return found

    def changes(self, run_id):
        return summary(self.api.ListFileChanges(session_id=self.session, run_id=run_id).changes)
