"""The values that an app's or a user's sessions share."""

import random

import pytest

from tests.importing.written import append, event
from tests.ledger.commands import succeeds


def setting(invocation_id, values):
    return event(invocation_id, "user", "set", actions={"state_delta": values})


@pytest.mark.parametrize("seed", range(3))
def test_each_rewind_brings_back_the_value_of_whichever_session_wrote_before(seed, tenant, tmp_path):
    dice, source, writes = random.Random(seed), tmp_path / "adk.db", []
    for number in range(16):
        id, key = dice.choice("abc"), dice.choice(["user:k", "app:k"])
        writes.append((id, key, number))
        append(source, id, [setting(f"i{number}", {key: number})])
        if dice.random() < 0.2:
            tenant.take(source)
    tenant.take(source)
    while writes:
        id = dice.choice(writes)[0]
        latest = [write for write in writes if write[0] == id][-1]
        writes.remove(latest)
        tenant.Rewind(session_id=f"shop/ann/{id}", before_run_id=f"i{latest[2]}")
        assert tenant.state(f"shop/ann/{id}") == {key: number for _, key, number in writes}


def test_a_value_that_adks_rewind_left_stays_under_a_later_one(tenant, tmp_path):
    source = append(tmp_path / "adk.db", "a", [setting("first", {"user:k": 1})])
    append(source, "b", [setting("second", {"user:k": 2})])
    append(source, "a", [event("back", "user", actions={"rewind_before_invocation_id": "first"})])
    tenant.take(source)
    assert tenant.state("shop/ann/b") == {"user:k": 2}
    tenant.Rewind(session_id="shop/ann/b", before_run_id="second")
    assert tenant.state("shop/ann/b") == {"user:k": 1}


def test_a_value_set_here_stays_above_a_later_import_until_it_is_rewound(tenant, tmp_path):
    source = append(tmp_path / "adk.db", "a", [], **{"user:k": "initial"})
    tenant.take(source)
    here = tenant.run("shop/ann/a", "hello", state_json='{"user:k": "here"}')
    tenant.take(append(source, "b", [setting("later", {"user:k": "ADK's"})]))
    for session, run_id, value in ("a", here.run_id, "here"), ("b", "later", "ADK's"):
        assert tenant.state("shop/ann/a") == {"user:k": value}
        tenant.Rewind(session_id=f"shop/ann/{session}", before_run_id=run_id)
    assert tenant.state("shop/ann/a") == {"user:k": "initial"}


def test_many_values_of_one_moment_are_stored_and_copied(new_ledger, tmp_path):
    values = {f"app:{number}": number for number in range(1100)}
    source, db = append(tmp_path / "adk.db", "a", [setting("i", values)]), new_ledger()
    succeeds("import-adk", source, "--db", tmp_path / "first.db")
    succeeds("copy", db, "--db", tmp_path / "first.db")
    assert "1 new session" in succeeds("import-adk", source, "--db", db, "--tenant", "another")
    assert "Checked 2 sessions, 2 runs" in succeeds("verify", "--db", db)
