"""A JSON object that lasts from run to run, and is stored as its changes."""

import json
from typing import Any

from runcontrol_server.agent.run import Run

_MEMO = "runcontrol.document"
_ABSENT: Any = object()

# A change is `[value]`, `{"members": {key: change or null}}`,
# or `{"keep": count, "at": [[index, change]], "add": [value]}`.
Change = Any


def _diff(old: Any, new: Any) -> Change | None:
    if old is new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        members = {
            key: change for key, value in new.items() if (change := _diff(old.get(key, _ABSENT), value))
        }
        members.update(dict.fromkeys(old.keys() - new.keys()))
        return {"members": members} if members else None
    if isinstance(old, list) and isinstance(new, list):
        pairs = enumerate(zip(old, new, strict=False))
        at = [[index, change] for index, (a, b) in pairs if a is not b and (change := _diff(a, b))]
        keep = min(len(old), len(new))
        return {"keep": keep, "at": at, "add": new[keep:]} if at or len(old) != len(new) else None
    return None if type(old) is type(new) and old == new else [new]


def _patch(old: Any, change: Change, own: dict[int, list[Any]]) -> Any:
    """Leaves `old` as it is, but for the lists in `own`, so that many changes cost one copy of each."""
    if isinstance(change, list):
        return change[0]
    if "members" in change:
        members = dict(old)
        for key, inner in change["members"].items():
            if inner is None:
                del members[key]
            else:
                members[key] = _patch(members.get(key), inner, own)
        return members
    items = old if id(old) in own else list(old)
    own[id(items)] = items
    items[change["keep"] :] = change["add"]
    for index, inner in change["at"]:
        items[index] = _patch(items[index], inner, own)
    return items


class Document:
    """For a framework that hands over its whole history each time. It takes all of the run's records."""

    def __init__(self, run: Run) -> None:
        self.run = run
        past = run.past
        known = next((ended for ended in reversed(past) if _MEMO in ended.memo), None)
        value, memo = known.memo.pop(_MEMO) if known else ({}, {})
        own: dict[int, list[Any]] = {}
        for ended in past[known.index + 1 if known else 0 :]:
            for record in ended.records:
                value = _patch(value, json.loads(record), own)
        if past:
            past[-1].memo[_MEMO] = value, memo
        # Never change it in place. A part that an update leaves alone stays the same object.
        self.value: dict[str, Any] = value
        # For what is derived from parts of `value`. The session's next run in this worker gets it too.
        self.memo: dict[Any, Any] = memo
        # The last run that made an update, and the runs after it.
        self.since = past[next((ended.index for ended in reversed(past) if ended.records), 0) :]

    def update(self, **members: Any) -> None:
        """Replaces these members, in one record."""
        if change := _diff(self.value, {**self.value, **members}):
            text = json.dumps(change, ensure_ascii=False, separators=(",", ":"))
            self.run.record(text.encode(errors="surrogatepass"))
            self.value = _patch(self.value, json.loads(text), {})
