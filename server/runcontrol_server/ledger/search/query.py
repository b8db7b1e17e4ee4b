"""Answers a search: first by the beginning of the id, then by that of its last part, and then by words."""

import base64
from contextlib import suppress
from typing import NamedTuple

import msgspec

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.ledger import lists
from runcontrol_server.ledger.database import READS, SEARCH
from runcontrol_server.ledger.ledger import Ledger, session_of
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.search import words
from runcontrol_server.ledger.search.documents import has_all, name_of, said_in, scope_terms, short_name_of
from runcontrol_server.ledger.search.indexer import Indexer
from runcontrol_server.ledger.search.words import Term

_BY_NAME, _BY_SHORT_NAME, _BY_WORDS = range(3)
_DEFAULT_PAGE_SIZE, _PAGE_SIZE = 20, 100
# An excerpt is looked for in so many of a run's first messages, of at most this size each.
_QUOTED_MESSAGES, _QUOTED_SIZE = 32, 64 * limits.KIB


class _Place(NamedTuple):
    """Of a match among the others. A page's token is that of its last."""

    stage: int = _BY_NAME
    name: bytes = b""
    key: int = 0


def _place_of(token: str) -> _Place:
    if not token:
        return _Place()
    with suppress(ValueError, msgspec.DecodeError):
        place = msgspec.msgpack.decode(base64.urlsafe_b64decode(token), type=_Place)
        if _BY_NAME <= place.stage <= _BY_WORDS and 0 <= place.key <= lists.LAST:
            return place
    raise invalid("page_token", "is not one that a search gave")


class Search:
    def __init__(
        self, ledger: Ledger, indexer: Indexer, tenant: str, request: api.SearchSessionsRequest
    ) -> None:
        self._ledger = ledger
        self._indexer = indexer
        self._tenant = tenant
        self._request = request
        self._prefix = name_of(request.query.strip())
        self._terms = words.terms_to_find(request.query)
        self._scope = [Term(term) for term in scope_terms(tenant, request.agent, request.user_id)]
        # The longest is likely to be the rarest.
        self._quoted = max(self._terms, key=lambda term: len(term.text), default=Term(""))
        self._response = api.SearchSessionsResponse()

    async def page(self) -> api.SearchSessionsResponse:
        request, response = self._request, self._response
        most, after = min(request.page_size or _DEFAULT_PAGE_SIZE, _PAGE_SIZE), _place_of(request.page_token)
        response.incomplete = not await self._indexer.catch_up(self._tenant, request.user_id)
        last, size = after, 0
        while True:
            # One more than fits shows whether there is another page.
            wanted = most + 1 - len(response.matches)
            places = await self._candidates(after, wanted)
            found, examined = await self._matches(places)
            for place, match, depth in found:
                size += match.ByteSize()
                if len(response.matches) == most or (response.matches and size > lists.LARGEST_PAGE):
                    response.next_page_token = base64.urlsafe_b64encode(msgspec.msgpack.encode(last)).decode()
                    return response
                if depth:
                    await self._quote(match, place.key, depth)
                response.matches.append(match)
                last = place
            if examined < len(places) or len(places) == wanted:
                after = places[examined - 1]
            elif after.stage == _BY_WORDS:
                return response
            else:
                after = _Place(after.stage + 1)

    async def _candidates(self, after: _Place, most: int) -> list[_Place]:
        request = self._request
        if after.stage == _BY_WORDS:
            if not self._terms:
                return []
            terms = [*self._terms, *self._scope]
            keys = await self._ledger.word_index.find(self._tenant, terms, after.key or lists.LAST, most)
            return [_Place(_BY_WORDS, key=key) for key in keys]
        column = "name" if after.stage == _BY_NAME else "short_name"
        # These are the conditions of the partial indexes.
        conditions = ["user_id = $5 AND user_id <> ''" if request.user_id else "$5 = ''"]
        conditions += ["length(short_name) > 0"] if after.stage == _BY_SHORT_NAME else []
        rows = await self._ledger.database.fetch(
            SEARCH["by_name"].format(column=column, conditions=" AND ".join(conditions)),
            self._tenant,
            *max((after.name, after.key), (self._prefix, 0)),
            # No text has this byte.
            self._prefix + b"\xff",
            request.user_id,
            request.agent,
            most,
            long=True,
        )
        return [_Place(after.stage, *row) for row in rows]

    async def _matches(self, places: list[_Place]) -> tuple[list[tuple[_Place, api.SessionMatch, int]], int]:
        """The places that hold, each with the depth to quote from, and how many of them all were examined."""
        if not places:
            return [], 0
        fetch, keys = self._ledger.database.fetch, [place.key for place in places]
        terms = [*self._scope, *(self._terms if places[0].stage == _BY_WORDS else ())]
        if self._response.incomplete:
            # A match may be missing from such a search, but rewound text must not be found by it.
            await self._indexer.refresh(keys)
        conditions = f"{has_all(terms, 2)} AND d.session IN ({_marks(len(terms) + 2, keys)})"
        query = SEARCH["sizes_of_matches"].format(conditions=conditions)
        needles = [term.needle for term in (self._quoted, *terms)]
        holding = {key: (depth, size) for key, depth, size in await fetch(query, *needles, *keys, long=True)}
        examined = lists.fitting([holding.get(key, (0, 0))[1] for key in keys], len(keys))
        if not (keys := [key for key in keys[:examined] if key in holding]):
            return [], examined
        rows = await fetch(READS["sessions_by_key"].format(numbers=_marks(1, keys)), *keys, long=True)
        sessions = {stored.address.key: stored for stored in lists.sound([*rows], session_of)}
        found = []
        for place in places:
            stored = sessions.get(place.key)
            if stored and self._first_stage(stored.address) == place.stage and self._reaches(stored.address):
                match = api.SessionMatch(session=stored.summary.session, by_id=place.stage != _BY_WORDS)
                found.append((place, match, 0 if match.by_id else holding[place.key][0]))
        return found, examined

    def _first_stage(self, address: Address) -> int:
        """A session that matches in several ways is given once."""
        names = name_of(address.session_id), short_name_of(address)
        return next((stage for stage, name in enumerate(names) if name.startswith(self._prefix)), _BY_WORDS)

    def _reaches(self, address: Address) -> bool:
        """Judged by the session's own row, so that no damage to an index can show another's."""
        return address.tenant == self._tenant and self._request.user_id in ("", address.user_id)

    async def _quote(self, match: api.SessionMatch, key: int, depth: int) -> None:
        query = SEARCH["messages_to_quote"]
        for match.run_id, *row in await self._ledger.database.fetch(
            query, key, depth, _QUOTED_SIZE, _QUOTED_MESSAGES
        ):
            if text := words.excerpt(said_in(row), self._quoted):
                match.excerpt = text
                return


def _marks(first: int, keys: list[int]) -> str:
    return ", ".join(f"${first + index}" for index in range(len(keys)))
