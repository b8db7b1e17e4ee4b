"""A list that is kept on disk once it is large."""

import pickle
import tempfile
from collections.abc import Iterator
from typing import Generic, TypeVar

from runcontrol_server.contract import limits

T = TypeVar("T")


class Spool(Generic[T]):
    """It is filled, and then read. Its file has no name, so nothing else can read it or is left to remove."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(4 * limits.MIB)  # noqa: SIM115
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, item: T) -> None:
        pickle.dump(item, self._file)
        self._count += 1

    def __iter__(self) -> Iterator[T]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def close(self) -> None:
        self._file.close()
