"""Notes what the agents are loaded from, so that `--reload` knows what to watch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from runcontrol_server.telemetry.libraries import is_library
from runcontrol_server.worker import lessons


class Inputs(Struct):
    """Absolute paths, as bytes since they need not be UTF-8."""

    # Where modules are imported from.
    folders: set[bytes] = set()
    # The files that were read or looked for, such as prompts and settings.
    read: set[bytes] = set()
    # A change to one of these must not cause a reload, which would change it again.
    written: set[bytes] = set()

    def add(self, other: "Inputs") -> None:
        self.folders |= other.folders
        self.read |= other.read
        self.written |= other.written


def _note(paths: set[bytes], path: object) -> None:
    if isinstance(path, str | bytes | os.PathLike) and not is_library(
        name := os.path.abspath(os.fsdecode(path))
    ):
        paths.add(os.fsencode(name))


@contextmanager
def noting(inputs: Inputs) -> Iterator[None]:
    modules, folders, is_noting = set(sys.modules), set(sys.path), True

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if is_noting and event == "open":
            path, _, flags = details
            _note(inputs.written if flags & (os.O_WRONLY | os.O_RDWR) else inputs.read, path)
        elif is_noting and event == "os.rename":
            _note(inputs.written, details[1])

    # A hook cannot be removed.
    sys.addaudithook(hear)
    try:
        yield
    finally:
        is_noting = False
        for folder in set(sys.path) - folders:
            _note(inputs.folders, folder)
        for name, file in lessons.files_of_modules(besides=modules).items():
            if name.partition(".")[0] not in ("runcontrol", "runcontrol_server"):
                _note(inputs.folders, os.path.dirname(file))
