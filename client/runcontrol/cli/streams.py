"""Turns a standard stream that is closed or broken into an error that names it, for every command."""

import io
import os
import sys
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_INPUT, _OUTPUT, _ERROR = range(3)


class _Stream(io.FileIO):
    def __init__(self, descriptor: int, was_closed: bool) -> None:
        if was_closed:
            # Otherwise the next socket or file would get its number, and with it what children print.
            _point_at_nothing(descriptor)
        super().__init__(descriptor, "r" if descriptor == _INPUT else "w", closefd=False)
        self.refuses = was_closed and descriptor != _ERROR
        self.reader_may_leave = True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self.refuses:
            raise click.ClickException("standard input is closed")
        try:
            return super().readinto(buffer)
        except OSError as error:
            raise click.ClickException(f"standard input cannot be read: {error.strerror}") from None

    def write(self, data: "ReadableBuffer") -> int:
        """Fails only once, so that what is left in the buffer gives no second error at the exit."""
        if self.refuses:
            self.refuses = False
            raise click.ClickException("standard output is closed")
        try:
            return super().write(data)
        except OSError as error:
            _point_at_nothing(self.fileno())
            if self.fileno() == _ERROR:
                # There is nowhere left to report it, and the exit code still tells how the command went.
                return super().write(data)
            if isinstance(error, BrokenPipeError) and self.reader_may_leave:
                raise  # click ends quietly on this, as `| head` expects.
            raise click.ClickException(f"standard output cannot be written: {error.strerror}") from None


def _point_at_nothing(descriptor: int) -> None:
    if (nothing := os.open(os.devnull, os.O_RDWR)) != descriptor:
        os.dup2(nothing, descriptor)
        os.close(nothing)
    os.set_inheritable(descriptor, True)


def _guarded(descriptor: int, original: io.TextIOWrapper | None) -> io.TextIOWrapper:
    raw = _Stream(descriptor, was_closed=original is None)
    is_input = descriptor == _INPUT
    return io.TextIOWrapper(
        io.BufferedReader(raw) if is_input else io.BufferedWriter(raw),
        encoding=original.encoding if original else "utf-8",
        errors=original.errors if original and is_input else "backslashreplace",
        newline="\n",
        line_buffering=True,
    )


def guard() -> None:
    """Call it before anything is opened. Streams that a host program has replaced are left alone."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if (original := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            setattr(sys, name, _guarded(descriptor, original))


def expect_a_server() -> None:
    """A server may be started without standard output, but it must say why it ends if that breaks."""
    buffer = getattr(sys.stdout, "buffer", None)
    if isinstance(raw := getattr(buffer, "raw", None), _Stream):
        raw.refuses = raw.reader_may_leave = False
