"""A JSON object that lasts from run to run, and is stored as its changes."""

import json
from typing import Any

from runcontrol_server.agent.run import Run
from runcontrol_server.agent.values import Input, ToolResult
from runcontrol_server.contract.reports import NOT_BEGUN

_MEMO = "runcontrol.document"
_ABSENT: Any = object()

# A change is `[value]`, `{"members": {key: change or null}}`,
# or `{"keep": count, "at": [[index, change]], "add": [value]}`.
Change = Any


def _diff(old: Any, new: Any) -> Change | None:
    if old is new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        members = {key: it for key, value in new.items() if (it := _diff(old.get(key, _ABSENT), value))}
        members.update(dict.fromkeys(old.keys() - new.keys()))
        return {"members": members} if members else None
    if isinstance(old, list) and isinstance(new, list):
        pairs = enumerate(zip(old, new, strict=False))
        at = [[index, it] for index, (a, b) in pairs if a is not b and (it := _diff(a, b))]
        keep = min(len(old), len(new))
        return {"keep": keep, "at": at, "add": new[keep:]} if at or len(old) != len(new) else None
    return None if type(old) is type(new) and old == new else [new]


def _patch(old: Any, change: Change, own: dict[int, list[Any]]) -> Any:
    """Leaves `old` as it is, but for the lists in `own`, so that many changes cost one copy of each."""
    if isinstance(change, list):
        return change[0]
    if "members" in change:
        members = dict(old)
        for key, it in change["members"].items():
            if it is None:
                del members[key]
            else:
                members[key] = _patch(members.get(key), it, own)
        return members
    items = old if id(old) in own else list(old)
    own[id(items)] = items
    items[change["keep"] :] = change["add"]
    for index, it in change["at"]:
        items[index] = _patch(items[index], it, own)
    return items


class Document:
    """For a framework that hands over its whole history each time. It takes all of the run's records.

    A run's first `update` should take in what the runs before it left undone: `result`, `unfinished`
    and `missed` look back only as far as the last run that made an update.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        past = run.past
        known = next((it for it in reversed(past) if _MEMO in it.memo), None)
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
        self._since = past[next((it.index for it in reversed(past) if it.records), 0) :]

    def update(self, **members: Any) -> None:
        """Replaces these members, in one record."""
        if change := _diff(self.value, {**self.value, **members}):
            text = json.dumps(change, ensure_ascii=False, separators=(",", ":"))
            self._run.record(text.encode(errors="surrogatepass"))
            self.value = _patch(self.value, json.loads(text), {})

    async def result(self, call_id: str) -> ToolResult | None:
        """The ledger's result for a call that has none in the document."""
        return await self._run.result_of(self._since[0], call_id) if self._since else None

    async def result_text(self, call_id: str) -> str:
        """What to tell the model of such a call, which may never have reached the ledger."""
        result = await self.result(call_id)
        value = result.value if result else {"error": NOT_BEGUN}
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    def unfinished(self, author: str) -> list[str]:
        """The author's answers that were cut off."""
        return [it.text for past in self._since for it in past.unfinished if it.author == author and it.text]

    async def missed(self) -> list[Input]:
        """The user messages of runs that ended before their first update."""
        inputs = [await self._run.input_of(past) for past in self._since if not past.records]
        return [it for it in inputs if it]
