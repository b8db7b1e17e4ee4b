"""The store that graphs are given, beside LangGraph's own."""

import json
import random

import pytest
from langgraph.store.memory import InMemoryStore

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.testing import Server
from tests.harness import Api, new_id
from tests.memory.conftest import HERE
from tests.memory.project import graphs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def api(folder):
    with Server(HERE / "project", HERE / "own_store", env={"STORE_FOLDER": str(folder)}) as server:
        yield Api(server.address)


def step(method, *arguments, **options):
    return [method, arguments, options]


def do(api, agent, *steps, session="", run_id="", **state):
    data = json.dumps({"steps": steps, **state})
    run = api.run(session or new_id(), agent=agent, data_json=data, run_id=run_id or new_id()).run
    assert run.status == pb.RUN_STATUS_COMPLETED, run.failure
    return json.loads(run.output_json)["results"]


def natively(store, steps):
    return [graphs.shown(graphs.call(store, each)) for each in json.loads(json.dumps(steps))]


def rounded(results):
    return json.loads(json.dumps(results), parse_float=lambda text: pytest.approx(float(text), abs=1e-5))


FILTERS = [
    None, None, {"kind": "a"}, {"kind": {"$ne": "a"}}, {"kind": {"$eq": 'é"'}}, {"n": {"$gt": 2, "$lte": 7}},
    {"n": {"$lt": "4"}}, {"n": {"$gte": 5.0}, "kind": "b"}, {"deep": {"flag": True}}, {"deep": {"flag": 1}},
    {"deep": {"kind": "a"}}, {"pair": [1, {"$gt": 0}]}, {"missing": None}, {"deep": {}},
]  # fmt: skip


def random_steps(chance, root):
    # InMemoryStore orders and lists every namespace that was ever touched, so each is filled first, in order.
    namespaces = [
        [root, *rest] for rest in ([], ["a"], ["a", "b"], ["a", "b", "a"], ["a!"], ["ab"], ["é", "b"])
    ]

    def put(namespace, key):
        kinds = ["a", "b", 'é"']
        value = {
            "text": f"text {chance.random()}",
            "tags": [f"tag {chance.random()}" for _ in range(2)],
            "kind": chance.choice(kinds),
            "n": chance.randrange(10),
            "deep": {"flag": chance.random() < 0.5, "kind": chance.choice(kinds)},
            "pair": [1, chance.randrange(2)],
        }
        return step("put", namespace, key, value, index=False if key == "plain" else None)

    steps = [put(namespace, "anchor") for namespace in namespaces]
    for _ in range(250):
        namespace, key = chance.choice(namespaces), chance.choice(["z", "y", "1", "é", "plain"])
        page = {"limit": chance.choice([0, 1, 3, 50]), "offset": chance.choice([0, 0, 1, 4])}
        where, prefix = chance.choice(FILTERS), namespace[: chance.randint(1, 3)]
        listing = {
            "prefix": [root, *chance.choice([[], ["a"], ["*", "b"]])],
            "suffix": chance.choice([None, ["b"], ["*", "a"]]),
            "max_depth": chance.choice([None, 1, 2, 3]),
        }
        choices = [
            put(namespace, key),
            put(namespace, key),
            step("delete", namespace, key),
            step("get", namespace, key),
            step("search", prefix, filter=where, **page),
            # InMemoryStore repeats the items that have no score at every offset.
            step("search", prefix, filter=where, query=f"query {chance.random()}", limit=page["limit"]),
            step("list_namespaces", **listing, **page),
        ]
        steps.append(chance.choice(choices))
    return steps


@pytest.mark.parametrize(("agent", "seed"), [("supplied", 1), ("threaded", 2), ("factory", 3)])
def test_it_answers_as_langgraphs_own_store_does(api, agent, seed):
    steps = random_steps(random.Random(seed), new_id())
    expected = natively(InMemoryStore(index={"embed": graphs.embed, "fields": ["text", "tags[*]"]}), steps)
    for each, ours, theirs in zip(steps, do(api, agent, *steps), rounded(expected), strict=True):
        assert ours == theirs, each


def test_a_tool_saves_a_value_that_a_node_finds_and_a_rewind_takes_back(api, session):
    stream = api.run(session, "otters", agent="remembering")
    assert stream.text == "otters 1.00 datetime.date(2020, 1, 2)"
    assert len(do(api, "supplied", step("search", ["saved"]))[0]) == 1
    api.Rewind(session_id=session, before_run_id=stream.run_id)
    assert do(api, "supplied", step("search", ["saved"])) == [[]]


def test_the_projects_time_to_live_applies_and_is_refreshed(api):
    ns = [new_id()]
    do(
        api,
        "threaded",
        step("put", ns, "read", {}),
        step("put", ns, "unread", {}),
        step("put", ns, "kept", {}, ttl=None),
    )
    do(api, "threaded", step("get", ns, "read"), minutes_later=40)
    (found,) = do(api, "threaded", step("search", ns), minutes_later=80)
    assert [key for _, key, _, _ in found] == ["read", "kept"]


def test_an_in_memory_store_starts_from_its_import_and_is_the_ledgers(api, session):
    books = ["seeded", "books"]
    reads = [
        step("search", books),
        step("search", books, query="c"),
        step("search", books, filter={"title": "b"}),
        step("get", books, "a"),
        step("list_namespaces", prefix=["seeded"]),
    ]
    writes = [
        step("delete", books, "a"),
        step("put", books, "c", {"title": "changed"}),
        step("put", books, "d", {"title": "new"}),
        step("put", ["seeded", "art"], "e", {"title": "new"}),
    ]
    native = graphs.seeded_store()
    at_import, changed = rounded(natively(native, reads)), rounded(natively(native, writes + reads))
    assert do(api, "brought", *writes, *reads, session=session, run_id="writer") == changed
    assert do(api, "supplied", step("get", books, "d")) == [{"title": "new"}]
    assert not api.Rewind(session_id=session, before_run_id="writer").rewound.effects
    assert do(api, "brought", *reads) == at_import


def test_a_subgraphs_in_memory_store_is_the_ledgers_too(api, session):
    do(api, "nested", step("put", [session], "a", {"n": 1}), session=session, run_id="writer")
    assert do(api, "supplied", step("get", [session], "a")) == [{"n": 1}]
    api.Rewind(session_id=session, before_run_id="writer")
    assert do(api, "nested", step("get", [session], "a")) == [None]


def test_writes_to_another_store_are_taken_back_unless_overwritten(api, session, folder):
    do(api, "foreign", *(step("put", ["n"], key, {"was": key}) for key in ("changed", "deleted", "taken")))
    puts = [step("put", ["n"], key, {"n": n}) for n, key in enumerate(["changed", "changed", "new", "taken"])]
    do(api, "foreign", *puts, step("delete", ["n"], "deleted"), session=session, run_id="writer")
    (folder / "taken").write_text('{"by": "another"}')
    effects = api.Rewind(session_id=session, before_run_id="writer").rewound.effects
    assert [effect.call.name for effect in effects] == [*["FileStore.put"] * 4, "FileStore.delete"]
    assert {effect.undo for effect in effects} == {pb.UNDO_DONE}
    assert {path.name: json.loads(path.read_text()) for path in folder.iterdir()} == {
        "changed": {"was": "changed"},
        "deleted": {"was": "deleted"},
        "taken": {"by": "another"},
    }


def test_a_write_to_a_store_that_no_other_worker_can_find_is_still_listed(api, session):
    do(api, "opening", step("delete", ["n"], "absent"), session=session, run_id="writer")
    (effect,) = api.Rewind(session_id=session, before_run_id="writer").rewound.effects
    assert (effect.call.name, effect.call.args_json) == ("FileStore.delete", '{"items":[["n","absent"]]}')
    assert effect.undo == pb.UNDO_UNSPECIFIED
