"""The buffer between the two ends of a live call. The server and its workers use it too."""

import re
import time
from collections import deque
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

_PATIENCE_SECONDS = 2.0
_MOST_BYTES = 8 * 2**20
# Roughly what a frame costs beyond its content.
_OVERHEAD = 200


@lru_cache(64)
def _seconds_a_byte(media_type: str) -> float:
    """Known only for plain sound, which has 16 bits a sample and by default Gemini's rate."""
    if not media_type.lower().startswith(("audio/pcm", "audio/l16")):
        return 0
    rate = re.search(r"rate=([1-9]\d{3,5})\b", media_type)
    return 1 / 2 / (int(rate[1]) if rate else 24_000)


class _Entry(NamedTuple, Generic[T]):
    number: int
    item: T
    size: int = 0
    due: float = 0


class Backlog(Generic[T]):
    """A queue that drops media which is too late, or which does not fit. It keeps all else.

    Models speak faster than their sound plays. So a frame is late only from when the sound before it would
    have ended, and a reader that takes frames as it plays them loses none.
    """

    def __init__(self, patience: float = _PATIENCE_SECONDS) -> None:
        # The frames of media that were dropped. The reader resets it.
        self.dropped = 0
        self._patience = patience
        self._media: deque[_Entry[T]] = deque()
        self._others: deque[_Entry[T]] = deque()
        self._size = 0
        self._count = 0
        self._sound_ends = 0.0

    @property
    def others(self) -> int:
        """How many items wait that are not media. The writer has to bound those."""
        return len(self._others)

    @property
    def media_size(self) -> int:
        return self._size

    def put(self, item: T) -> None:
        self._count += 1
        self._others.append(_Entry(self._count, item))

    def put_media(self, item: T, size: int, media_type: str) -> None:
        self._count += 1
        due = max(time.monotonic(), self._sound_ends)
        self._sound_ends = due + size * _seconds_a_byte(media_type)
        self._media.append(_Entry(self._count, item, size + _OVERHEAD, due))
        self._size += size + _OVERHEAD
        self._drop_old_media()

    def clear_media(self) -> None:
        self._media.clear()
        self._size, self._sound_ends = 0, 0

    def drop_oldest_media(self) -> bool:
        """Tells whether there was any."""
        if had_media := bool(self._media):
            self._take_media()
            self.dropped += 1
        return had_media

    def take(self) -> T | None:
        self._drop_old_media()
        if self._media and not (self._others and self._others[0].number < self._media[0].number):
            return self._take_media()
        return self._others.popleft().item if self._others else None

    def _take_media(self) -> T:
        entry = self._media.popleft()
        self._size -= entry.size
        return entry.item

    def _drop_old_media(self) -> None:
        too_old = time.monotonic() - self._patience
        while self._media and (self._size > _MOST_BYTES or self._media[0].due < too_old):
            self.drop_oldest_media()
