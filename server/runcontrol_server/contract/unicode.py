"""Text that can be encoded. Python's strings can hold half a surrogate pair, and UTF-8 cannot.

A model's stream may contain one, and `os.fsdecode` makes one of each byte that it cannot decode.
"""

import copy
import re
from operator import is_
from typing import Any, TypeVar, cast

T = TypeVar("T")

_SURROGATE = re.compile(r"[\ud800-\udfff]")
# Most fields of a framework's objects are of these types, so it pays to pass over them without a call.
_WITHOUT_TEXT = frozenset((type(None), bool, int, float, bytes))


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
    kind, fields = type(value), None
    if isinstance(value, dict):
        old = [*value, *value.values()]
    elif kind in (list, tuple, set, frozenset):
        old = list(value)
    elif hasattr(kind, "__pydantic_fields__") or hasattr(kind, "__dataclass_fields__"):
        fields = dict(getattr(value, "__dict__", ()))
        old = list(fields.values())
    else:
        return value
    if not old or id(value) in ancestors:
        return value
    ancestors.add(id(value))
    new = [part if type(part) in _WITHOUT_TEXT else _repaired(part, ancestors) for part in old]
    ancestors.remove(id(value))
    if all(map(is_, old, new)):
        return value
    if isinstance(value, dict):
        return dict(zip(new[: len(value)], new[len(value) :], strict=True))
    if fields is None:
        return kind(new)
    other = copy.copy(value)
    vars(other).update(zip(fields, new, strict=True))
    return other
