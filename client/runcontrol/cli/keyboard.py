"""Reads the lines that are typed at the terminal while a command prints a run."""

import contextlib
import os
import select
import sys
import threading
from collections.abc import Callable, Iterator

from runcontrol import errors
from runcontrol.cli.options import report


@contextlib.contextmanager
def listen(handle: Callable[[str], None]) -> Iterator[None]:
    """Gives each line to `handle`, on another thread. Leaving the block waits for the line in hand.

    Lines that are already waiting, as in a paste or a pipe, were written for the next prompt and stay there.
    """
    if not sys.stdin.isatty() or select.select([sys.stdin], [], [], 0)[0]:
        yield
        return
    closed, closing = os.pipe()
    reader = threading.Thread(target=_read, args=(closed, handle), daemon=True)
    reader.start()
    try:
        yield
    finally:
        os.close(closing)
    # After an error the run is still to be stopped, and `handle` may be waiting for that.
    reader.join()


def _read(closed: int, handle: Callable[[str], None]) -> None:
    with open(closed, "rb"):
        # A terminal gives one line for each read, and nothing for Ctrl-D.
        while closed not in select.select([sys.stdin, closed], [], [])[0] and (
            data := os.read(sys.stdin.fileno(), 65536)
        ):
            try:
                if line := data.decode(sys.stdin.encoding).rstrip():
                    handle(line)
            except (errors.RunControlError, ValueError) as error:
                report(error)
