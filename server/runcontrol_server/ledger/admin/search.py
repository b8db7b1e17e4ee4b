"""Checks what a session is found by against its conversation."""

from runcontrol_server.ledger import history
from runcontrol_server.ledger.admin.connection import AdminConnection
from runcontrol_server.ledger.admin.replay import Disagreement
from runcontrol_server.ledger.database import SEARCH
from runcontrol_server.ledger.ledger import Ledger, StoredSession
from runcontrol_server.ledger.search.documents import Document
from runcontrol_server.ledger.search.indexer import Indexer
from runcontrol_server.rules import titles


async def check_document(connection: AdminConnection, session: StoredSession) -> None:
    ledger, key, summary = Ledger(connection), session.address.key, session.summary
    if summary.drawn_title != await history.drawn_title(ledger, key, await ledger.run(key, summary.head)):
        raise Disagreement("its title is not the one that its first message gives")
    ((is_unindexed, *stored),) = await connection.fetch(SEARCH["document_of_session"], key)
    # An active run's messages are stored without a change of the summary.
    if is_unindexed or summary.session.active_run_id:
        return
    document = Document(session.address)
    while await Indexer(ledger).extend({key: document}):
        pass
    if tuple(stored) != document.revision(titles.own(summary.session), stored[1], is_whole=True).row:
        raise Disagreement("the words that it is found by are not those of its conversation")
