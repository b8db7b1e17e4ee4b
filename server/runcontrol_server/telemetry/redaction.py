"""Describes exceptions and libraries' messages without the values in them.

A list of patterns cannot know every secret, and no pattern matches a prompt. So this works the other way
round: of a message it keeps what is written in the code that made it, and masks the rest.
"""

import dis
import os
import re
import traceback
from collections.abc import Iterator
from types import CodeType, TracebackType

MASK = "[...]"
_LONGEST = 4000
_MOST_EXCEPTIONS = 20
# When one of `_OPERATIONS` raises one of these, its text names only types, attributes and modules.
_ABOUT_CODE = (
    AttributeError, ImportError, IndexError, ModuleNotFoundError, NameError, TypeError,
    UnboundLocalError, ZeroDivisionError,
)  # fmt: skip
_OPERATIONS = "LOAD_", "IMPORT_", "BINARY_", "COMPARE_", "UNPACK_", "GET_"
_ABOUT_A_CALL = re.compile(
    r"[\w.<>]+\(\) (missing \d+ required [\w ,:'-]+|takes [\w ()]+)|'\w+' object is not callable"
)
_PLACEHOLDER = re.compile(r"%(?:\(\w+\))?[-#0 +.\d]*[sdrfgx]|\{[\w!:.]*\}")


def literal_part(text: str, code: CodeType | None) -> str:
    """Only phrases count as written in the code, since a single word there may be a password."""
    text = text[:_LONGEST]
    constants = [value for value in code.co_consts if isinstance(value, str)] if code else []
    phrases = {
        part
        for constant in constants
        for part in _PLACEHOLDER.split(constant)
        if " " in part and part.strip()
    }
    known = "|".join(map(re.escape, sorted(phrases, key=len, reverse=True)))
    pieces = re.split(f"({known})", text) if known else [text]
    # What the pattern matched is at the odd positions.
    return "".join(piece if index % 2 or not piece else MASK for index, piece in enumerate(pieces))


def _is_about_code(error: BaseException, text: str, origin: TracebackType) -> bool:
    if type(error) not in _ABOUT_CODE:
        return False
    # The frames that compiled extensions make up have no instructions.
    instruction = origin.tb_frame.f_code.co_code[origin.tb_lasti : origin.tb_lasti + 1]
    operation = dis.opname[instruction[0]] if instruction else ""
    return operation.startswith(_OPERATIONS) or bool(_ABOUT_A_CALL.fullmatch(text))


def _text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        return MASK
    if isinstance(error, OSError) and isinstance(error.errno, int) and type(error).__module__ == "builtins":
        return f"[Errno {error.errno}] {os.strerror(error.errno)}"
    origin = error.__traceback__
    while origin and origin.tb_next:
        origin = origin.tb_next
    if origin and _is_about_code(error, text, origin):
        return text
    text = literal_part(text, origin.tb_frame.f_code if origin else None)
    # The HTTP status is most of what a model provider's error has to say.
    fields = vars(error)
    for status in (
        fields.get("status_code"),
        fields.get("code"),
        getattr(fields.get("response"), "status_code", None),
    ):
        if isinstance(status, int) and 100 <= status < 600:
            return f"{text} (status {status})"
    return text


def _lines(error: BaseException, seen: set[int]) -> Iterator[str]:
    if id(error) in seen or len(seen) >= _MOST_EXCEPTIONS:
        return
    seen.add(id(error))
    if earlier := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        yield from _lines(earlier, seen)
        yield f"\nThat {'caused' if error.__cause__ else 'was being handled during'} this exception:\n\n"
    if error.__traceback__:
        yield "Traceback (most recent call last):\n"
        yield from traceback.format_tb(error.__traceback__)
    kind, text = type(error), _text(error)
    yield f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.") + (text and f": {text}") + "\n"
    if isinstance(error, BaseExceptionGroup):
        for number, member in enumerate(error.exceptions[:_MOST_EXCEPTIONS], 1):
            yield f"\nException {number} of {len(error.exceptions)} in that group:\n\n"
            yield from _lines(member, seen)


def describe(error: BaseException) -> str:
    """Every frame and type of a traceback, with its causes and groups."""
    text = "".join(_lines(error, set()))
    return f"{text}Start the server with --log-content to see what {MASK} hides\n" if MASK in text else text
