from tests.harness import eventually
from tests.importing.stores import restore
from tests.ledger.commands import succeeds


def test_imported_sessions_have_titles_and_are_found_by_what_was_said(tenant, tmp_path):
    tenant.take(restore("1.40.0-sqlite", tmp_path))
    assert tenant.session("shop/ann/plain").title == "hello from Köln"
    eventually(lambda: not tenant.SearchSessions(query="koln").incomplete)

    def found(query):
        return [match.session.session_id for match in tenant.SearchSessions(query=query).matches]

    assert found("koln") == ["shop/ann/plain"]
    # Another session has the word only in turns that ADK had rewound.
    assert found("volcanoes more") == []
    assert "0 problems" in succeeds("verify", "--db", tenant.server.db)
