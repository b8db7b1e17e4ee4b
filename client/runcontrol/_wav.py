"""Reads a WAV file as one channel of 16-bit samples.

The standard library's `wave` refuses floating-point samples, which many editors and recorders save, and a
client should not need NumPy.
"""

import struct
from collections.abc import Sequence
from math import inf, isnan
from typing import BinaryIO

_INTEGERS, _FLOATS, _EXTENSIBLE = 1, 3, 0xFFFE
_WIDTHS = {_INTEGERS: (1, 2, 3, 4), _FLOATS: (4, 8)}
# A program that writes to a pipe cannot go back to fill in the size.
_UNKNOWN_SIZES = 0, 0xFFFFFFFF


class WavFile:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        start, description = file.read(12), b""
        if (start[:4], start[8:]) != (b"RIFF", b"WAVE"):
            raise ValueError(f"{name} is not a WAV file")
        while len(header := file.read(8)) == 8 and header[:4] != b"data":
            size = int.from_bytes(header[4:], "little")
            chunk = file.read(size + size % 2)
            description = chunk if header[:4] == b"fmt " else description
        if len(header) < 8 or len(description) < 16:
            raise ValueError(f"{name} is a WAV file whose header is incomplete")
        size = int.from_bytes(header[4:], "little")
        self._left = inf if size in _UNKNOWN_SIZES else size
        encoding, channels, rate, _, block = struct.unpack_from("<HHIIH", description)
        self._encoding = int.from_bytes(description[24:26], "little") if encoding == _EXTENSIBLE else encoding
        self._channels: int = channels
        self._width: int = channels and block // channels
        self.rate: int = rate
        if not rate or self._width not in _WIDTHS.get(self._encoding, ()):
            raise ValueError(f"{name} is compressed or damaged. Save it with PCM or floating-point samples")

    def read(self, count: int) -> bytes:
        """The next `count` samples, or fewer at the end."""
        channels, block = self._channels, self._channels * self._width
        data = self._file.read(int(min(count * block, self._left)))
        self._left -= len(data)
        samples = self._samples(data[: len(data) - len(data) % block])
        mixed = [sum(samples[at : at + channels]) // channels for at in range(0, len(samples), channels)]
        return struct.pack(f"<{len(mixed)}h", *mixed)

    def _samples(self, data: bytes) -> Sequence[int]:
        width, count = self._width, len(data) // self._width
        if self._encoding == _FLOATS:
            values = struct.unpack(f"<{count}{'f' if width == 4 else 'd'}", data)
            return [0 if isnan(value) else round(max(-32768, min(value * 32768, 32767))) for value in values]
        if width == 1:
            return [(byte - 128) << 8 for byte in data]
        # The last two bytes of a sample are its most significant.
        return struct.unpack("<" + f"{width - 2}xh" * count, data)
