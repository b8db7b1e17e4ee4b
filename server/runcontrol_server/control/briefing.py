"""What a worker is told of a run's task: the message or the answers, with the run's tools and settings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.stored.v1 import stored_pb2 as stored


@dataclass(frozen=True, slots=True)
class Briefing:
    input: pb.RunAccepted
    # Each Interrupt, the agent's note on it, and its ResumeEntry with any secret.
    answers: list[tuple[bytes, bytes, bytes]]

    @classmethod
    def of(
        cls,
        accepted: pb.RunAccepted,
        pairs: Iterable[tuple[pb.Interrupt, pb.ResumeEntry]] = (),
        asker: stored.RunRecord | None = None,
    ) -> Self:
        """`asker` is the run that raised the interrupts."""
        contexts = asker.contexts if asker and accepted.resume else []
        answers = [
            (interrupt.SerializeToString(), context, entry.SerializeToString())
            for (interrupt, entry), context in zip(pairs, contexts, strict=True)
        ]
        return cls(_input(accepted, accepted), answers)

    def proceeding_as(self, accepted: pb.RunAccepted) -> "Briefing":
        """The same task, with the tools and settings of a run that proceeds with it."""
        return Briefing(_input(self.input, accepted), self.answers)


def _input(message: pb.RunAccepted, options: pb.RunAccepted) -> pb.RunAccepted:
    return pb.RunAccepted(
        text=message.text,
        files=message.files,
        data_json=message.data_json,
        tools=options.tools,
        settings_json=options.settings_json,
    )


async def read_briefing(ledger: Ledger, key: int, record: stored.RunRecord) -> Briefing | None:
    """The briefing of a run that has started. None if it had a secret answer, which the ledger lacks."""
    accepted = await ledger.accepted(key, record)
    if record.origin:
        origin = await ledger.run(key, record.origin)
        briefing = origin and await read_briefing(ledger, key, origin)
        return briefing and briefing.proceeding_as(accepted)
    if record.secret_interrupt_ids:
        return None
    asker = await ledger.run(key, record.previous) if accepted.resume else None
    return Briefing.of(
        accepted, zip(asker.run.interrupts if asker else [], accepted.resume, strict=True), asker
    )
