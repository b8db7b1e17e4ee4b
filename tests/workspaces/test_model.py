"""Random edits, stops, rewinds, restores, forks and emptied disks, beside a model of what is to be there."""

import os
import random
import shutil
from dataclasses import dataclass, replace
from itertools import count

import pytest

# Only runs touch the tree, so it is always as the head left it. Persons write these files too.
SHARED = "f0", "f1", "f2"
TREE = "a", "b", "a/a", "a/b", "b/a", "a/a/a"


@dataclass(frozen=True)
class Ran:
    run_id: str
    previous: "Ran | None"
    tree: dict
    # The shared files' versions. A person's deletion is a version too.
    before: dict
    after: dict


def lineage(run):
    return [*lineage(run.previous), run] if run else []


@dataclass
class Model:
    desk: object
    runs: list
    head: Ran | None
    shared: dict

    def move(self, head):
        now, then = lineage(self.head), lineage(head)
        steps = [(run.after, run.before) for run in reversed(now) if run not in then]
        for source, target in steps + [(run.before, run.after) for run in then if run not in now]:
            self.shared |= {name: target[name] for name in SHARED if self.shared[name] == source[name]}
        self.head = head

    def tree(self):
        return {path: found for path, found in self.desk.picture().items() if path.startswith(b"tree")}

    def check(self):
        texts, written = (
            self.desk.texts(),
            {name: text for name, text in self.shared.items() if "text" in text},
        )
        assert {name: texts[name] for name in SHARED if name in texts} == written
        assert self.tree() == (self.head.tree if self.head else {})
        assert self.desk.stored() == self.desk.picture()


def tree_command(chance, number):
    path = f"tree/{chance.choice(TREE)}"
    change = chance.choice(
        [
            f"rm -rf {path}; echo {number} > {path}",
            f"rm -rf {path}; mkdir {path}",
            f"mkdir -p {path}/a",
            f"rm -rf {path}; ln -s nowhere{number} {path}",
            f"chmod {chance.choice(['700', '750', '755'])} {path}",
            f"rm -rf {path}",
            f"mv -T {path} tree/{chance.choice(TREE)}",
        ]
    )
    return f"mkdir -p tree; ({change}) || true"


def run(model, chance, number):
    desk, fields = model.desk, {}
    if model.head and chance.random() < 0.2:
        edited = chance.choice(lineage(model.head))
        fields["replace_run_id"] = edited.run_id
        model.move(edited.previous)
    lines, before = [tree_command(chance, number) for _ in range(3)], dict(model.shared)
    name = chance.choice(SHARED)
    if chance.random() < 0.7:
        model.shared[name] = f"text{number}"
        lines.append(f"outside-a-call echo text{number} > {name}")
    elif "text" in model.shared[name]:
        model.shared[name] = ""
        lines.append(f"rm {name}")
    is_stopped = chance.random() < 0.3
    run_id = desk.hang(*lines, "hang", **fields).run_id if is_stopped else desk.run(*lines, **fields)
    model.head = Ran(run_id, model.head, model.tree(), before, dict(model.shared))
    model.runs.append(model.head)
    if is_stopped and desk.api.Cancel(session_id=desk.session, rewind=chance.random() < 0.5).HasField(
        "rewound"
    ):
        model.move(model.head.previous)


def as_a_person(model, chance, number):
    name = chance.choice(SHARED)
    if "text" in model.shared[name] and chance.random() < 0.4:
        model.desk.person(f"rm {name}")
        model.shared[name] = f"deleted{number}"
    else:
        model.desk.person(f"echo text{number} > {name}")
        model.shared[name] = f"text{number}"


def rewind(model, chance):
    target = chance.choice(model.runs)
    is_undone = target in lineage(model.head)
    fields = {"before_run_id" if is_undone else "to_run_id": target.run_id}
    listed = model.desk.rewind(dry_run=True, **fields)
    assert model.desk.rewind(**fields) == listed
    model.move(target.previous if is_undone else target)


@pytest.mark.parametrize("seed", range(int(os.environ.get("WORKSPACE_SEEDS", 2))))
def test_the_folder_is_always_as_the_model_says(desk, seed):
    chance, numbers = random.Random(seed), count()
    model = Model(desk, [], None, dict.fromkeys(SHARED, ""))
    run(model, chance, next(numbers))
    for _ in range(25):
        model.check()
        roll = chance.random()
        if roll < 0.1:
            shutil.rmtree(model.desk.home)
        elif roll < 0.2:
            at = chance.choice(model.runs)
            model = replace(model, desk=model.desk.fork(at_run_id=at.run_id), runs=lineage(at), head=at)
            model.shared = dict(at.after)
        elif roll < 0.6:
            as_a_person(model, chance, next(numbers))
        if chance.random() < 0.5:
            run(model, chance, next(numbers))
        else:
            rewind(model, chance)
    model.check()
