"""Titles and search, on both back ends. On PostgreSQL one replica writes and the other searches."""

import asyncio
import random

import pytest

from runcontrol import AsyncClient, errors
from runcontrol_server.contract import adk_ids
from tests.agents.scripted import script
from tests.auth.support import token_of
from tests.finding.test_words import FOUND, NOT_FOUND
from tests.harness import new_id
from tests.ledger.commands import succeeds


@pytest.fixture
def find(otto, user):
    return lambda query, **options: [
        match.session.session_id for match in otto.search_sessions(query, user_id=user, **options)
    ]


@pytest.fixture
def made(olga, user):
    """Makes a session in which the user has said these things."""

    def made(*texts, session_id="", **options):
        messages = [{"role": "user", "content": text} for text in texts]
        return olga.create_session(session_id, user_id=user, messages=messages, **options).session_id

    return made


def test_a_title_follows_the_first_message_through_edits_and_rewinds(olga, otto, session):
    first = olga.run("  Where is\nmy parcel? ", session_id=session)
    second = olga.run("It is late", session_id=session)
    assert otto.get_session(session).title == "Where is my parcel?"
    edit = olga.run("word " * 100, session_id=session, replace_run_id=first.run_id)
    assert otto.get_session(session).title == "word " * 15 + "word…"
    assert olga.rewind(session, before=edit.run_id).session.title == ""
    assert olga.rewind(session, to=second.run_id).session.title == "Where is my parcel?"
    assert olga.fork_session(session, at_run_id=edit.run_id).title.startswith("word word")


def test_a_title_that_is_set_stays_until_it_is_cleared(olga, otto, session, user, find):
    assert olga.create_session(session, user_id=user, title=" Big\tcustomer ").title == "Big customer"
    first = olga.run("hello", session_id=session)
    olga.run("goodbye", session_id=session, replace_run_id=first.run_id)
    fork = olga.fork_session(session)
    assert fork.title == "Big customer" and find("customer goodbye") == [fork.session_id, session]
    with olga.stream(script(["hang"]), session_id=session):
        assert otto.set_title(session, "Escalated").title_is_set
    assert find("escalated") == [session] and find("customer") == [fork.session_id]
    told = next(event.title_set for _, event in olga.watch(session) if event.HasField("title_set"))
    assert (told.title, told.requested_by) == ("Escalated", "otto")
    assert otto.set_title(session, "").title == "goodbye" and not find("escalated")
    with pytest.raises(errors.InvalidArgument, match=r"title.*200"):
        otto.set_title(session, "x" * 201)


def test_earlier_messages_and_files_give_titles(olga, user, find, tmp_path):
    messages = [{"role": "assistant", "content": "Welcome"}, {"role": "user", "content": "My kettle leaks"}]
    made = olga.create_session(user_id=user, messages=messages)
    assert made.title == "My kettle leaks" and find("welcome kettle") == [made.session_id]
    (path := tmp_path / "invoice.pdf").write_bytes(b"%PDF")
    session = olga.run(files=[path], user_id=user).session_id
    assert olga.get_session(session).title == "invoice.pdf" and find("invoice.pdf") == [session]


def test_both_databases_find_the_same_by_what_people_type(made, find, servers):
    sessions = {text: made(text) for text in dict(FOUND + NOT_FOUND)}
    # PostgreSQL looks through the latest sessions without its index.
    for _ in range(256 if servers[0].db.startswith("postgresql:") else 0):
        made()
    assert [(text, query) for text, query in FOUND if sessions[text] not in find(query)] == []
    assert [(text, query) for text, query in NOT_FOUND if sessions[text] in find(query)] == []
    for query in '"', "'", "\\", "*", "%", "_", "qq:* & !zz", "NEAR(qq zz)", "\0", "§":
        assert not find(query)
    assert len(find("退款" * 170)) == 0


def test_only_what_stands_in_the_conversation_is_found(olga, otto, session, user, find):
    olga.run("about the kettle", session_id=session, user_id=user)
    steps = script(
        ["think", "pondering"], ["say", "drafted"], ["end_message", "polished"], ["tool", "look", "looked"]
    )
    # The script is itself a message, which must not have these words.
    second = olga.run(steps.replace("d", "\\u0064"), session_id=session)
    (match,) = otto.search_sessions("kettle polished", user_id=user)
    assert (match.run_id, match.excerpt, match.by_id) == (second.run_id, "polished", False)
    assert not (find("pondering") or find("drafted") or find("looked"))
    olga.rewind(session, before=second.run_id)
    assert find("kettle") == [session] and not find("polished")
    olga.rewind(session, to=second.run_id)
    assert find("polished") == [session]
    with olga.stream(script(["hang"]), session_id=session):
        assert find("hang") == [session]
    olga.delete_session(session)
    assert not (find("kettle") or find(session))


def test_ids_come_first_and_no_session_comes_twice(otto, made, find, user):
    stem = f"Z{new_id()}"
    by_words = [made(f"see {stem}") for _ in range(3)]
    by_last_part = made(stem, session_id=adk_ids.session_id("agent", user, f"{stem}/1"))
    by_id = [made(stem, session_id=f"{stem}-{number}/{stem}") for number in range(3)]
    for size in 0, 1, 2:
        assert find(f" {stem.lower()} ", page_size=size) == [*by_id, by_last_part, *by_words[::-1]]
    assert find(f"{stem}/1") == [by_last_part] and find(stem[:-1] + "%", agent="other") == []
    assert [match.by_id for match in otto.search_sessions(stem)] == [True] * 4 + [False] * 3


def test_a_search_keeps_to_the_callers_tenant_and_user(callers):
    word = new_id()
    for client, name, user in (
        (callers.olga, "a", "alice"),
        (callers.olga, "b", "bob"),
        (callers.rival, "c", "alice"),
    ):
        client.run(f"{word} shared", session_id=f"{word}-{name}", user_id=user)
    for query in word, f"shared {word}":
        for client, names in (callers.auditor, "ab"), (callers.alice, "a"), (callers.rival, "c"):
            assert (
                "".join(sorted(match.session.session_id[-1] for match in client.search_sessions(query)))
                == names
            )
    with pytest.raises(errors.PermissionDenied):
        next(callers.alice.search_sessions(word, user_id="bob"))


@pytest.mark.parametrize("query", ["", "  ", "x" * 1025])
def test_a_query_must_have_a_size(otto, query):
    with pytest.raises(errors.InvalidArgument, match="query"):
        next(otto.search_sessions(query))


def test_long_sessions_and_messages_are_found_to_their_ends(made, find):
    long = made(*(f"turn{number}x" for number in range(300)))
    large = made(" ".join(f"w{number}x" for number in range(30_000)), "y" * 2**21 + " finally")
    assert find("turn0x turn299x") == [long] and find("w0x w29999x finally") == [large]


def test_the_index_follows_any_series_of_changes(olga, servers, user, find):
    chance, words = random.Random(3), ["alpha", "beta", "gamma", "delta", "omega", "sigma"]
    runs = {olga.create_session(user_id=user).session_id: []}
    for _ in range(60):
        session = chance.choice(sorted(runs))
        action = chance.choice(["run", "run", "edit", "before", "to", "fork"] if runs[session] else ["run"])
        standing = [run.run_id for run in olga.list_runs(session)]
        if action in ("run", "edit"):
            replaced = chance.choice(standing) if action == "edit" and standing else ""
            runs[session].append(
                olga.run(chance.choice(words), session_id=session, replace_run_id=replaced).run_id
            )
        elif action == "fork":
            runs[olga.fork_session(session).session_id] = standing
        else:
            olga.rewind(session, **{action: chance.choice(runs[session])})
        if chance.random() < 0.5:
            wanted = set(chance.sample(words, chance.randint(1, 2)))
            said = {name: {message.text for message in olga.list_messages(name)} for name in runs}
            assert set(find(" ".join(wanted))) == {name for name in runs if wanted <= said[name]}
    succeeds("verify", "--db", servers[0].db)


def test_the_asyncio_client_finds_and_names(servers, made, user):
    session = made("asynchronous")

    async def use():
        async with AsyncClient(servers[0].address, token=token_of("olga")) as client:
            await client.set_title(session, "Named")
            assert (await client.get_caller()).name == "olga"
            assert await client.count_inbox(user_id=user) == 0
            assert not (await client.cancel_runs(user_id=user)).runs
            return [
                match.session.title async for match in client.search_sessions("asynchronous", user_id=user)
            ]

    assert asyncio.run(use()) == ["Named"]
