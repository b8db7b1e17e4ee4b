"""How far a turn has come, besides its items and its agent."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.agent import clone


@dataclass
class Progress:
    """Each field is stored under its name, beside the items."""

    # At "screening" the items lack the user's message, since its guardrails have yet to pass. At "started"
    # the agent's hooks for its start have been called.
    stage: Literal["screening", "ready", "started"] = "screening"
    # The model calls that have been answered, which count towards `max_turns`.
    model_calls: int = 0
    # How many of the first items a handoff's filter gets as `input_history`. None if that is not known.
    given: int | None = None
    # The agents that have made a call, after which the SDK no longer forces one.
    have_called: list[str] = field(default_factory=list)
    # A handoff has been made whose agent's input guardrails may not have passed.
    owes_guardrails: bool = False
    # By call id, the latest reply's arguments that are not a JSON object. The items have "{}" for them.
    malformed: dict[str, str] = field(default_factory=dict)

    def note_reply(self, author: str, reply: list[items.Item], malformed: dict[str, str]) -> None:
        self.model_calls += 1
        self.owes_guardrails = False
        self.malformed = {id: malformed[id] for id in items.call_ids(reply) if id in malformed}
        has_called = any(items.is_call(item) or items.is_hosted_call(item) for item in reply)
        if has_called and author not in self.have_called:
            self.have_called.append(author)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        return cls(**{each.name: clone(stored[each.name]) for each in fields(cls) if each.name in stored})
