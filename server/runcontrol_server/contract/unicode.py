"""Text that can be encoded. Python's strings can hold half a surrogate pair, and UTF-8 cannot.

A model's stream may contain one, and `os.fsdecode` makes one of each byte that it cannot decode.
"""

import copy
import re
from collections.abc import Iterable
from operator import is_
from typing import Any, TypeVar, cast

T = TypeVar("T")

_SURROGATE = re.compile(r"[\ud800-\udfff]")


def printable(text: str) -> str:
    """Joins the halves of a pair, and puts "?" in the place of a lone half."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    joined = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return joined.encode(errors="replace").decode()


def encodable(value: T) -> T:
    """The value with all its text `printable`, in containers, dataclasses and Pydantic models too.

    The value is never changed. It is given back itself, unless there was something to replace.
    """
    return cast(T, _repaired(value, set()))


def _repaired(value: Any, ancestors: set[int]) -> Any:
    if isinstance(value, str):
        return printable(value)
    if id(value) in ancestors:
        return value

    def changed(parts: Iterable[Any]) -> list[Any] | None:
        ancestors.add(id(value))
        old = list(parts)
        new = [_repaired(part, ancestors) for part in old]
        ancestors.remove(id(value))
        return None if all(map(is_, old, new)) else new

    kind = type(value)
    if isinstance(value, dict):
        return dict(items) if (items := changed(value.items())) else value
    if kind in (list, tuple, set, frozenset):
        return kind(items) if (items := changed(value)) else value
    has_fields = hasattr(kind, "model_fields") or hasattr(kind, "__dataclass_fields__")
    if has_fields and (fields := changed(getattr(value, "__dict__", {}).items())):
        other = copy.copy(value)
        vars(other).update(fields)
        return other
    return value
