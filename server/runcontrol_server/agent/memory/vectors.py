"""Cosine similarity, and sketches by which a search finds the vectors that are worth comparing.

A sketch is the signs of a vector after a fixed random rotation. The share of bits in which two sketches
differ estimates the angle between their vectors. Sketches are stored, so the rotation must never change.
"""

import functools
import hashlib
import math
import struct
from collections.abc import Sequence
from operator import add, mul, sub

BITS = 1024
MOST_DIMENSIONS = 16_384

Vector = Sequence[float]


def unit(vector: Vector) -> Vector:
    if not 0 < len(vector) <= MOST_DIMENSIONS:
        raise ValueError(f"a vector has 1 to {MOST_DIMENSIONS} numbers, not {len(vector)}")
    length = math.hypot(*vector)
    if not math.isfinite(length):
        raise ValueError("a vector's numbers must be finite")
    return tuple([float(number) / (length or 1) for number in vector])


def similarity(query: Vector, units: Sequence[Vector]) -> float:
    """The highest cosine among unit vectors. `math.dist` is the one quick product that Python 3.11 has."""
    if not any(query):
        return 0.0
    return max(1 - math.dist(query, vector) ** 2 / 2 if any(vector) else 0.0 for vector in units)


def pack(units: Sequence[Vector]) -> bytes:
    return b"".join(struct.pack(f"<{len(vector)}f", *vector) for vector in units)


def unpack(data: bytes, dimensions: int) -> list[Vector]:
    return list(struct.iter_unpack(f"<{dimensions}f", data))


@functools.cache
def _signs(count: int) -> list[float]:
    return [1.0 if byte & 1 else -1.0 for byte in hashlib.shake_128(b"runcontrol sketch").digest(count)]


def sketch(vector: Vector) -> int:
    """It flips signs, folds the vector to BITS numbers, and takes their Walsh-Hadamard transform."""
    # A short vector is repeated, since each copy gets other signs.
    repeated = list(vector) * max(BITS // len(vector), 1)
    flipped = list(map(mul, repeated, _signs(len(repeated))))
    numbers = [0.0] * BITS
    for start in range(0, len(flipped), BITS):
        block = flipped[start : start + BITS]
        numbers[: len(block)] = map(add, numbers[:], block)
    for _ in range(BITS.bit_length() - 1):
        even, odd = numbers[::2], numbers[1::2]
        numbers = [*map(add, even, odd), *map(sub, even, odd)]
    return int("".join(["1" if number > 0 else "0" for number in numbers]), 2)


def sketches_text(units: Sequence[Vector]) -> str:
    """The number of dimensions, and then each sketch in hexadecimal."""
    return " ".join([str(len(units[0])), *(f"{sketch(vector):x}" for vector in units)]) if units else ""
