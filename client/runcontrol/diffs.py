"""The differences between two versions of a file, for the commands and the console."""

import difflib
import io
import time
from collections.abc import Iterator

MOST_BYTES = 512 * 1024
_MOST_LINES = 10_000
_SEARCH_SECONDS = 0.2


class NoDiff(Exception):
    """Its message says why the file has none."""


class _HastyMatcher(difflib.SequenceMatcher[str]):
    """The search can take cubic time. Once it gives up, the rest shows as replaced, which is still true."""

    def __init__(self, before: list[str], after: list[str]) -> None:
        super().__init__(None, before, after)
        self._deadline = time.thread_time() + _SEARCH_SECONDS

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        if time.thread_time() > self._deadline:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def check_size(size: int) -> None:
    """Lets a caller find out before it has read the whole file."""
    if size > MOST_BYTES:
        raise NoDiff(f"The file is over {MOST_BYTES // 1024} KiB")


def unified(before: bytes, after: bytes) -> list[str]:
    """The hunks of a unified diff, as lines without line feeds. Raises NoDiff for a binary or large file."""
    old, new = _lines(before), _lines(after)
    diff = []
    for hunk in _HastyMatcher(old, new).get_grouped_opcodes():
        first, last = hunk[0], hunk[-1]
        diff.append(f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@")
        for tag, old_start, old_end, new_start, new_end in hunk:
            diff += _marked(" " if tag == "equal" else "-", old[old_start:old_end])
            if tag != "equal":
                diff += _marked("+", new[new_start:new_end])
    return diff


def _lines(data: bytes) -> list[str]:
    check_size(len(data))
    if b"\0" in data:
        raise NoDiff("The file is binary")
    if data.count(b"\n") > _MOST_LINES:
        raise NoDiff(f"The file has over {_MOST_LINES:,} lines")
    return io.StringIO(data.decode(errors="backslashreplace"), newline="\n").readlines()


def _span(start: int, end: int) -> str:
    """An empty span is numbered after the line before it."""
    return f"{start + (end > start)},{end - start}"


def _marked(mark: str, lines: list[str]) -> Iterator[str]:
    for line in lines:
        yield mark + line.removesuffix("\n")
        if not line.endswith("\n"):
            yield "\\ No newline at end of file"
