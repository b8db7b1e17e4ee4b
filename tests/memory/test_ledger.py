"""`run.memory`, on both databases."""

import json
import math
import random
import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import runcontrol
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.harness import Api, eventually, new_id
from tests.ledger.commands import fails, succeeds
from tests.memory.conftest import HERE, do


def keys(found):
    return [key for key, _, _ in found]


class Model:
    """Memory is what the writes of the live runs leave, when they are made in order."""

    def __init__(self):
        self.writes = []
        self.parents = {}
        self.heads = {}

    def line(self, run):
        return [*self.line(self.parents[run]), run] if run else []

    def items(self):
        live = {(session, run) for session, head in self.heads.items() for run in self.line(head)}
        latest = {name: value for writer, name, value in self.writes if writer in live}
        return {name: value for name, value in latest.items() if value}


@pytest.mark.parametrize("seed", range(2))
def test_it_follows_rewinds_restores_forks_and_deletions(api, ns, seed):
    chance, model, known = random.Random(seed), Model(), {}
    names = [(label, key) for label in "ab" for key in "xyz"]
    check = [["search", ns], ["namespaces", ns], *(["get", [*ns, label], key] for label, key in names)]

    def assert_shown(results):
        items, (found, namespaces, *values) = model.items(), results
        assert values == [items.get(name) for name in names]
        assert sorted(value["n"] for _, value, _ in found) == sorted(value["n"] for value in items.values())
        assert namespaces == [[*ns, label] for label in sorted({label for label, _ in items})]

    for _ in range(50):
        session = chance.choice([*model.heads] or [None])
        action = chance.choice(["new", "write", "write", "write", "move", "move", "move", "fork", "delete"])
        if session is None or action in ("new", "write"):
            session, run, steps = session if session and action == "write" else new_id(), new_id(), []
            model.parents[run], model.heads[session] = model.heads.get(session), run
            known.setdefault(session, []).append(run)
            for label, key in chance.choices(names, k=3):
                value = {"n": len(model.writes)} if chance.random() < 0.75 else None
                model.writes.append(((session, run), (label, key), value))
                steps.append(["put", [*ns, label], key, value] if value else ["delete", [*ns, label], key])
            assert_shown(do(api, session, *steps, *check, run_id=run)[3:])
            continue
        if action == "move" and known[session]:
            run = chance.choice(known[session])
            before = run in model.line(model.heads[session])
            api.Rewind(session_id=session, **{"before_run_id" if before else "to_run_id": run})
            model.heads[session] = model.parents[run] if before else run
        elif action == "fork":
            api.ForkSession(session_id=session, new_session_id=(fork := new_id()))
            model.heads[fork], known[fork] = model.heads[session], model.line(model.heads[session])
        elif action == "delete":
            api.DeleteSession(session_id=session)
            del model.heads[session]
        assert_shown(do(api, "", *check))


def test_a_cancelled_run_keeps_its_writes_until_it_is_rewound(api, ns, session):
    for rewind, expected in (True, None), (False, {"n": 1}):
        api.start(session, json.dumps([["put", ns, "k", {"n": 1}], ["hang"]])).until("custom")
        api.Cancel(session_id=session, rewind=rewind)
        assert do(api, "", ["get", ns, "k"]) == [expected]


def test_a_finished_calls_write_outlives_a_crash_and_is_made_once(api, session, path):
    run = api.run(session, path, agent="crashing").run
    assert (run.status, run.continuations) == (pb.RUN_STATUS_COMPLETED, 1)
    assert len(do(api, "", ["search", [session]])[0]) == 1


def test_a_write_and_the_listing_of_an_outside_one_outlive_the_server(session):
    with Server(f"{HERE}/agents.py:plain", f"{HERE}/agents.py:waiting") as server:
        stream = Api(server.address).start(
            session, "go", agent="waiting", on_disconnect="ON_DISCONNECT_CONTINUE"
        )
        stream.until("custom")
        server.stop(signal.SIGKILL)
        server.start()
        api = Api(server.address, "plain")
        assert api.watch(session, stream.run_id).finish().status == pb.RUN_STATUS_COMPLETED
        assert len(do(api, "", ["search", [session]])[0]) == 1
        effects = api.Rewind(session_id=session, before_run_id=stream.run_id).rewound.effects
        listed = {effect.call.name: effect.undo for effect in effects}
        assert listed == dict.fromkeys(["remember", "outside"], pb.UNDO_UNSPECIFIED)


def test_searches_go_on_across_pages(api, ns):
    chance = random.Random(1)
    vectors = [[round(chance.gauss(0, 1), 3) for _ in range(8)] for _ in range(1200)]
    writes = [
        [ns, f"k{n}", {"n": n, "kind": f'é"{n % 400}'}, None, [f"w{n % 500}", f"v{n % 7}"], [vector]]
        for n, vector in enumerate(vectors)
    ]
    query = vectors[1111]
    _, tail, equal, above, by_words, by_vector = do(
        api,
        "",
        ["write", writes],
        ["search", ns, {"with": {"offset": 1198}}],
        ["search", ns, {"with": {"where": {"kind": 'é"399'}}}],
        ["search", ns, {"with": {"where": {"n": {"$gt": 1197}}}}],
        ["search", ns, {"with": {"words": ["w499", "v5"], "limit": 3}}],
        ["search", ns, {"with": {"vector": query}}],
    )
    assert keys(tail) == keys(above) == ["k1198", "k1199"]
    assert keys(equal) == ["k399", "k799", "k1199"]
    assert [(key, score) for key, _, score in by_words] == [("k999", 2), ("k5", 1), ("k12", 1)]
    cosines = [sum(map(float.__mul__, query, v)) / math.hypot(*v) / math.hypot(*query) for v in vectors]
    nearest = sorted(range(1200), key=lambda n: -cosines[n])[:10]
    assert keys(by_vector) == [f"k{n}" for n in nearest]
    assert [score for *_, score in by_vector] == pytest.approx([cosines[n] for n in nearest], abs=1e-5)


def test_large_items_come_back_whole(api, ns):
    for key in "abc":
        do(api, "", ["put", ns, key, {"text": key * 2_500_000, "n": 1}])
    assert do(api, "", ["sizes", ns, {"with": {"where": {"n": 1}}}]) == [[2_500_000] * 3]


def test_an_item_expires_unless_a_read_refreshes_it(api, ns):
    do(api, "", ["put", ns, "b", {"old": 1}], *(["put", ns, key, {}, {"with": {"ttl": 100}}] for key in "ab"))
    do(
        api,
        "",
        ["pass_time", 60, ["get", ns, "a"]],
        ["pass_time", 60, ["get", ns, "b", {"with": {"refresh": False}}]],
    )
    quietly = ["search", ns, {"with": {"refresh": False}}]
    sooner, later = do(api, "", ["pass_time", 130, quietly], ["pass_time", 190, quietly])
    assert (keys(sooner), later) == (["a"], [])


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (["put", ["n"], "k" * 3000, {}], "A memory's namespace with its key takes"),
        (["put", ["n"], "k", [1]], "TypeError"),
        (["search", ["n"], {"with": {"limit": 500.0}}], "TypeError"),
        (["search", ["n"], {"with": {"where": {"n": {"$in": [1]}}}}], "ValueError"),
    ],
)
def test_bad_input_fails_the_run(api, session, step, cause):
    assert cause in api.run(session, json.dumps([step])).run.failure.message


def test_tenants_share_nothing(tmp_path):
    tokens = {tenant: new_id() * 3 for tenant in "ab"}
    callers = (
        f'[[caller]]\nname = "{t}"\ntoken = "{token}"\ntenant = "{t}"\n' for t, token in tokens.items()
    )
    (tmp_path / "auth.toml").write_text("".join(callers))
    with Server(f"{HERE}/agents.py:plain", "--auth-file", tmp_path / "auth.toml") as server:

        def run(tenant, *steps):
            with runcontrol.Client(server.address, token=tokens[tenant]) as client:
                return json.loads(client.run(json.dumps(steps)).run.output_json)

        run("a", ["put", ["n"], "k", {"of": "a"}])
        assert run("b", ["get", ["n"], "k"], ["search"], ["namespaces"]) == [None, [], []]
        assert run("a", ["get", ["n"], "k"]) == [{"of": "a"}]


def test_the_ledgers_commands_cover_it(new_ledger, tmp_path):
    db, copy, secret = new_ledger(), tmp_path / "copy.db", new_id()
    with Server(f"{HERE}/agents.py:plain", db=db) as server:
        api = Api(server.address)
        do(api, "overwritten", ["put", ["n"], "k", {"text": "first"}])
        do(api, "holder", ["put", ["n"], "k", {"text": secret}, {"with": {"vectors": [[1, 2]]}}])
        succeeds("backup", copy, "--db", db)
        assert "Kept session 'holder': long-term memory" in succeeds(
            "prune", "--older-than", "0s", "--db", db
        )
        assert do(api, "", ["get", ["n"], "k"]) == [{"text": secret}]
        succeeds("prune", "--older-than", "0s", "--include-remembered", "--db", db)
        assert do(api, "", ["get", ["n"], "k"]) == [None]
        succeeds("verify", "--db", db)
        if not db.startswith("postgresql:"):
            eventually(lambda: secret.encode() not in Path(db).read_bytes())

    succeeds("copy", db := new_ledger(), "--db", copy)
    with Server(f"{HERE}/agents.py:plain", db=db) as server:
        found = do(
            Api(server.address), "", ["put", ["n"], "new", {}], ["search", {"with": {"vector": [2, 4]}}]
        )
        assert found[1] == [["k", {"text": secret}, pytest.approx(1)], ["new", {}, None]]
    with closing(sqlite3.connect(copy)) as connection, connection:
        connection.execute("DELETE FROM memory_vectors")
    assert "has lost its vectors" in fails("verify", "--db", copy)
