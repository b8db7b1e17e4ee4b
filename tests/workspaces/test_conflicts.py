"""Persons and runs change the same paths at random, on two disks, and restores are cut off."""

import os
import random
import shutil
from itertools import count

import pytest

from runcontrol_server.contract.reports import FolderRules
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.workspace.folder import Folder
from runcontrol_server.workspace.home import Home
from runcontrol_server.workspace.snapshots import Reader
from tests.workspaces.support import picture

PATHS = "a", "b", "a/a", "a/b", "b/a", "a/a/a"


def change(root, chance, text):
    path = root / chance.choice(PATHS)
    for parent in reversed(path.relative_to(root).parents[:-1]):
        if (root / parent).is_symlink() or (root / parent).is_file():
            (root / parent).unlink()
        (root / parent).mkdir(exist_ok=True)
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    chance.choice(
        [lambda: path.write_text(text)] * 3 + [path.mkdir, lambda: path.symlink_to(text), lambda: None]
    )()


def contents(root):
    return {data for _, data in picture(root).values()}


class Session:
    def __init__(self):
        self.root, self.blobs = b"", {}

    async def read(self, *key):
        return self.blobs[key]

    def send(self, part):
        self.blobs[part.blob_id, part.part] = part.data

    async def open(self, home, moves=(), cut_off_after=-1):
        reader = Reader(self.read)
        folder = Folder(home, FolderRules("", [], 1000, 1 << 20), reader, self.send)
        folder.fill_if_absent()
        await folder.plan(stored.Workspace(snapshot=self.root, moves=moves))
        read, reads = reader.read, count()

        async def read_until_cut_off(place):
            if next(reads) == cut_off_after:
                raise InterruptedError
            return await read(place)

        reader.read = read_until_cut_off
        try:
            await folder.settle()
        except InterruptedError:
            return await self.open(home, moves)
        self.keep(folder)
        return folder

    def keep(self, folder):
        self.root = folder.snapshot.root
        folder.remember()


@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKSPACE_SEEDS", 3))))
async def test_only_a_run_or_a_person_takes_away_what_a_person_wrote(tmp_path, seed):
    chance, session, runs = random.Random(seed), Session(), []
    for number in range(30):
        disk = tmp_path / chance.choice("xy")
        root, written = disk / "files", set()
        if root.exists():
            for index in range(chance.randrange(3)):
                change(root, chance, f"person{number}.{index}")
            written = {data for data in contents(root) if data.startswith(b"person%d." % number)}
        undone = [runs.pop() for _ in range(chance.randrange(min(len(runs), 2) + 1))]
        moves = [stored.FileMove(source=after, target=before) for before, after in undone]
        with Home.opened(str(disk)) as home:
            folder = await session.open(home, moves, chance.randrange(3))
            assert written <= contents(root)
            # The disk is just as the snapshot says, so a run that does nothing has nothing to store.
            assert not folder.take()
            before = session.root
            for index in range(2):
                change(root, chance, f"run{number}.{index}")
            folder.take()
            session.keep(folder)
            runs.append((before, session.root))
