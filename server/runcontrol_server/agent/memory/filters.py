"""Filters on an item's value, in LangGraph's language."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runcontrol_server.contract import jsontext

Test = Callable[[Any], bool]

_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def members_test(wanted: Mapping[str, Any]) -> Test:
    """Raises ValueError for an unknown operator."""
    tests = [(key, _test(member)) for key, member in wanted.items()]

    def passes(value: Any) -> bool:
        if not isinstance(value, dict):
            return False
        # A search runs this for every item, and `all` with a generator takes twice as long.
        for key, test in tests:  # noqa: SIM110
            if not test(value.get(key)):
                return False
        return True

    return passes


def _has_operators(wanted: dict[str, Any]) -> bool:
    return any(key.startswith("$") for key in wanted)


def _test(wanted: Any) -> Test:
    if isinstance(wanted, dict) and _has_operators(wanted):
        tests = [_operator_test(*member) for member in wanted.items()]
        return tests[0] if len(tests) == 1 else lambda value: all(test(value) for test in tests)
    if isinstance(wanted, dict):
        return members_test(wanted)
    if isinstance(wanted, list):
        tests = [_test(element) for element in wanted]
        return lambda value: (
            isinstance(value, list) and len(value) == len(tests) and all(map(operator.call, tests, value))
        )
    return _operator_test("$eq", wanted)


def _operator_test(name: str, operand: Any) -> Test:
    if name in ("$eq", "$ne"):
        return lambda value: (value == operand) == (name == "$eq")
    if name not in _ORDERS:
        raise ValueError(f"Unsupported operator: {name}")
    order = _ORDERS[name]

    def is_in_order(value: Any) -> bool:
        try:
            return bool(order(float(value), float(operand)))
        except (TypeError, ValueError, OverflowError):
            return isinstance(value, str) and isinstance(operand, str) and order(value, operand)

    return is_in_order


def needles(wanted: Mapping[str, Any]) -> Iterator[str]:
    """Texts that the JSON of every match has, by which the database leaves most other items out."""
    for key, member in wanted.items():
        if isinstance(member, dict) and not _has_operators(member):
            yield from needles(member)
        elif isinstance(text := member.get("$eq") if isinstance(member, dict) else member, str):
            yield jsontext.dumps({key: text})[1:-1]
