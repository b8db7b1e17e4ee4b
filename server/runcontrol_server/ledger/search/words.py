"""Turns text into the terms that are indexed and searched for.

It is done here, and not by the databases, so that both find the same and no text is ever query syntax.
A term has no white space, and no ASCII character but lower-case letters and digits.
"""

import re
import unicodedata
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

_LONGEST_TERM = 64
_SHORTEST_PREFIX = 3
_BEFORE_MATCH, _EXCERPT = 50, 160

# Scripts that put no space between words or before particles: Thai, Lao, Myanmar, Khmer, CJK.
_UNSPACED = (
    "\u0e01-\u0eff\u1000-\u1049\u1050-\u109f\u1780-\u17d3\u3005-\u3007\u3041-\u309f\u30a1-\u30fa\u30fc-\u30ff"
    "\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff"
)
# Python does not count the vowel signs of India's scripts as letters.
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff])"
_WORD = re.compile(f"{_LETTER}+")
# Words that punctuation joins, as in an e-mail address or an order number.
_COMPOUND = re.compile(rf"{_LETTER}++(?:[-_.,:/@+#'\u2019\u2010-\u2013]{_LETTER}++)*+")
_STRETCH = re.compile(f"[{_UNSPACED}]+")
# A flag is two characters.
_EMOJI = re.compile(
    "[\U0001f1e6-\U0001f1ff]{2}|[\u2300-\u23ff\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff]"
)
_LETTERS_THEN_DIGITS = re.compile(r"([a-z]+)(\d+)")
_DIGIT = re.compile(r"\d")
# Accents, the vowel points of Hebrew and Arabic, invisible joiners and hyphens, and the variants of emoji.
_IGNORED = re.compile(
    "[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u0640\u064b-\u065f\u0670\xad\u200c-\u200f\u2060\ufe00-\ufe0f\ufeff"
    "\U0001f3fb-\U0001f3ff]"
)
# Unicode does not take these apart into a letter and an accent.
_PLAIN_LETTERS = {"ø": "o", "ł": "l", "đ": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe"}
_OTHER_LETTER = re.compile(f"[{''.join(_PLAIN_LETTERS)}]")


class Term(NamedTuple):
    text: str
    # Any term that begins with the text matches.
    is_prefix: bool = False

    @property
    def needle(self) -> str:
        """What a list of terms, with a space on both sides of each, contains if it has this one."""
        return f" {self.text}" if self.is_prefix else f" {self.text} "


def folded(text: str) -> str:
    """Without case, accents and differences of width."""
    if text.isascii():
        return text.lower()
    bare = _IGNORED.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", _OTHER_LETTER.sub(lambda found: _PLAIN_LETTERS[found[0]], bare))


def terms_of(text: str) -> set[str]:
    """All that the text can be found by."""
    chunks = folded(text).split()
    terms = set()
    for chunk in set(chunks):
        if chunk.isascii() and (word := chunk.strip(".,!?:;")).isalpha():
            terms.add(word[:_LONGEST_TERM])
        else:
            terms.update(term[:_LONGEST_TERM] for term in _terms_of_chunk(chunk))
    # "ORD 4711" is found by "ORD-4711" too.
    for first, second in pairwise(chunks):
        if second[0].isdigit() and (before := _WORD.findall(first)) and (after := _WORD.match(second)):
            terms.add((before[-1] + after[0])[:_LONGEST_TERM])
    return terms


def _terms_of_chunk(chunk: str) -> Iterator[str]:
    for compound in _COMPOUND.findall(chunk):
        parts = _WORD.findall(compound)
        yield from parts
        yield from _pairs(parts)
        yield "".join(parts)
        for part in parts:
            if code := _LETTERS_THEN_DIGITS.fullmatch(part):
                yield from code.groups()
    if not chunk.isascii():
        yield from _EMOJI.findall(chunk)
        for stretch in _STRETCH.findall(chunk):
            yield from stretch
            yield from _pairs(list(stretch))


def _pairs(parts: list[str]) -> list[str]:
    return [first + second for first, second in pairwise(parts)]


def terms_to_find(query: str) -> list[Term]:
    """What a text must have all of. The last word may be unfinished, unless something follows it."""
    text = folded(query)
    found: list[str] = _EMOJI.findall(text)
    for stretch in _STRETCH.findall(text):
        found += _pairs(list(stretch)) or [stretch]
    for compound in _COMPOUND.findall(text):
        parts = _WORD.findall(compound)
        # The parts of an address or a number mean little unless they stand together.
        is_one_thing = len(parts) > 1 and ("@" in compound or _DIGIT.search(compound))
        found += _pairs(parts) if is_one_thing else parts
    last = found[-1] if found else ""
    is_unfinished = len(last) >= _SHORTEST_PREFIX and last.isalpha() and text.endswith(last)
    return [Term(term[:_LONGEST_TERM], is_unfinished and term == last) for term in dict.fromkeys(found)]


def _before_folding(text: str, place: int) -> int:
    """About where a place in the folded text is in the text itself."""
    for start in range(0, len(text), _EXCERPT):
        piece = text[start : start + _EXCERPT]
        if place < (length := len(folded(piece))):
            return start + place * len(piece) // length
        place -= length
    return max(len(text) - 1, 0)


def excerpt(text: str, term: Term) -> str:
    """The text around the term, on one line. Empty if it does not have the term."""
    plain = folded(text)
    between = "" if _STRETCH.match(term.text) else r"[\W_]{0,2}"
    letters = between.join(map(re.escape, term.text))
    whole = rf"(?<!\w){letters}" + ("" if term.is_prefix else r"(?!\w)")
    if not (found := re.search(whole, plain) or re.search(re.escape(term.text), plain)):
        return ""
    place = _before_folding(text, found.start())
    start = max(place - _BEFORE_MATCH, 0)
    if start:
        start = text.find(" ", start, place) + 1 or start
    shown = " ".join(text[start : start + _EXCERPT].split())
    return f"{'…' if start else ''}{shown}{'…' if start + _EXCERPT < len(text) else ''}"
