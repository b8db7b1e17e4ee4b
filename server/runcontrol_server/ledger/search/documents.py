"""What a session is found by: its names, and each distinct word of its title and conversation."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import adk_ids, jsontext, limits
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.database import SEARCH, Row
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.search.words import Term, terms_of
from runcontrol_server.ledger.tables import RunColumns
from runcontrol_server.rules import status

# Of a long text, so many characters are taken apart before other work gets its turn.
_TEXT_AT_ONCE = 16 * limits.KIB
# And of a run's short messages, so many.
_MESSAGES_AT_ONCE = 32


class Revision(NamedTuple):
    """A session's new document."""

    row: Row
    # The checksum of the row that it replaces. If that has changed, another replica was quicker.
    replaces: int
    new_words: str
    # Whether it has all that the session had when it was read.
    is_whole: bool


class WordIndex(Protocol):
    """A database's own full-text index of the documents."""

    async def store(self, revisions: list[Revision]) -> None:
        """The session of each whole one counts as indexed, unless it has changed since it was read."""

    async def find(self, tenant: str, terms: list[Term], before: int, most: int) -> list[int]:
        """The highest keys below `before` of documents that have all the terms, or once had them."""


def scope_terms(tenant: str, agent: str, user_id: str) -> list[str]:
    """They let the full-text index itself keep to a tenant, an agent or a user. No text gives such a term."""
    names: list[tuple[str, ...]] = [("tenant", tenant)]
    names += [(kind, tenant, name) for kind, name in (("agent", agent), ("user", user_id)) if name]
    return [f"§{tables.alias(*name):x}" for name in names]


def name_of(session_id: str) -> bytes:
    return session_id.casefold().encode()


def short_name_of(address: Address) -> bytes:
    """The last part of an id that has several, which for one of ADK's is the id that ADK shows."""
    if "/" not in address.session_id:
        return b""
    adk_id = adk_ids.adk_id(address.agent, address.user_id, address.session_id)
    return name_of(adk_id if adk_id != address.session_id else adk_id.rpartition("/")[2])


def said_in(row: Row) -> str:
    """For a row of `messages`. Reasoning, the calls and results of tools, and a damaged row say nothing."""
    message = pb.Message()
    # An upgrade gives even a damaged row a sound checksum.
    with suppress(DecodeError):
        message = pb.Message.FromString(row[-1] if tables.is_sound(row) else b"")
    if message.role not in (pb.ROLE_USER, pb.ROLE_ASSISTANT):
        return ""
    texts = [message.text, *(file.name for file in message.files)]
    if message.data_json:
        with suppress(ValueError):
            texts += _values_in(jsontext.parse(message.data_json))
    return "\n".join(filter(None, texts))


def _values_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _values_in(inner)
    elif not isinstance(value, bool | None):
        yield str(value)


class Document:
    """Its first line has the scope and a title that was set. Line N has what was first said at depth N.

    So a turn adds a line, a rewind drops lines, and a word's line names the run to take an excerpt from.
    """

    def __init__(self, address: Address, row: Row | None = None) -> None:
        """`row` is the stored one. If that is damaged, the document is made anew."""
        self.address = address
        self._messages_added = 0
        self._replaces = row[-2] if row else 0
        # `run` is the last ended run that it covers.
        self.run, self.depth, self._stored = 0, 0, ""
        if row and tables.CHECKS["search_documents"](row):
            self.run, self.depth, self._stored = row[2], row[3], row[-1]
        self.go_back_to(self.run, self.depth)

    def go_back_to(self, run: int, depth: int) -> None:
        self.run, self.depth = run, depth
        self._lines = self._stored.split("\n")[1 : depth + 1]
        kept = "".join(self._lines)
        self._known, self._size = set(kept.split()), len(kept.encode())
        self._fresh: list[str] = []

    async def add(self, message: Row) -> None:
        self._messages_added += 1
        if self._messages_added % _MESSAGES_AT_ONCE == 0:
            await asyncio.sleep(0)
        text, start = said_in(message), 0
        while start < len(text) and self._size < limits.SEARCH_WORDS:
            if start:
                await asyncio.sleep(0)
            # Pieces overlap, so that whatever one of them cuts is whole in the next.
            for term in sorted(terms_of(text[start : start + _TEXT_AT_ONCE + 256]) - self._known):
                if self._size < limits.SEARCH_WORDS:
                    self._known.add(term)
                    self._fresh.append(term)
                    self._size += len(term.encode()) + 1
            start += _TEXT_AT_ONCE
            start = text.rfind(" ", start - 256, start) + 1 or start

    def end_line(self, run: RunColumns) -> None:
        line = f" {' '.join(self._fresh)} " if self._fresh else ""
        self._size += bool(line)
        self._lines.append(line)
        self._fresh = []
        if run.status not in (status.RUNNING, status.STOPPING):
            self.run, self.depth = run.number, run.depth

    def revision(self, own_title: str, updated: int, is_whole: bool) -> Revision:
        address = self.address
        heading = scope_terms(address.tenant, address.agent, address.user_id) + sorted(terms_of(own_title))
        words = "\n".join([f" {' '.join(heading)} ", *self._lines])
        columns = (
            address.key, updated, self.run, self.depth, address.tenant, address.agent, address.user_id,
            name_of(address.session_id), short_name_of(address),
        )  # fmt: skip
        row = *columns, tables.checksum(columns, words.encode()), words
        return Revision(row, self._replaces, words.removeprefix(self._stored), is_whole)


def statements_of(revisions: list[Revision]) -> list[tuple[str, list[Row]]]:
    """The SQL that stores them, each with its rows of parameters."""
    whole = [revision.row for revision in revisions if revision.is_whole]
    return [
        (SEARCH["put_document"], [(*revision.row, revision.replaces) for revision in revisions]),
        (SEARCH["mark_indexed"], [(row[0], row[1], row[-2]) for row in whole]),
    ]


def has_all(terms: list[Term], first_parameter: int) -> str:
    """SQL for whether a document has the terms, whose needles are the parameters from that one on."""
    return " AND ".join(f"strpos(words, ${first_parameter + index}) > 0" for index in range(len(terms)))
