"""Input guardrails that run beside the model. Nothing of its reply is said or done until they pass."""

import asyncio
from dataclasses import replace
from typing import Any

from agents import Agent, GuardrailFunctionOutput, InputGuardrail, InputGuardrailTripwireTriggered


class Screening:
    def __init__(self) -> None:
        # One for each guardrail that has yet to be waited for: None if it passed, and otherwise its error.
        self.verdicts: list[asyncio.Future[Exception | None]] = []

    def watched(self, guardrails: list[InputGuardrail[Any]]) -> list[InputGuardrail[Any]]:
        """The SDK must be about to run all of these."""
        return [
            self._watch(guardrail) if guardrail.run_in_parallel else guardrail for guardrail in guardrails
        ]

    async def passed(self) -> None:
        for verdict in asyncio.as_completed(self.verdicts):
            if error := await verdict:
                raise error
        self.verdicts = []

    def _watch(self, guardrail: InputGuardrail[Any]) -> InputGuardrail[Any]:
        verdict: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self.verdicts.append(verdict)

        def settle(error: Exception | None) -> None:
            # A handoff back to the first agent can run its guardrails again.
            if not verdict.done():
                verdict.set_result(error)

        async def check(context: Any, agent: Agent[Any], input: Any) -> GuardrailFunctionOutput:
            try:
                result = await guardrail.run(agent, input, context)
            except Exception as error:
                settle(error)
                raise
            settle(InputGuardrailTripwireTriggered(result) if result.output.tripwire_triggered else None)
            return result.output

        return replace(guardrail, guardrail_function=check, name=guardrail.get_name())
