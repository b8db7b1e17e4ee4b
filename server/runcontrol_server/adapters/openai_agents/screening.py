"""Input guardrails that run beside the model. Nothing of the turn is kept, said or done until they pass."""

import asyncio
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from agents import Agent, GuardrailFunctionOutput, InputGuardrail, InputGuardrailTripwireTriggered

from runcontrol_server.agent import Run


class Screening:
    def __init__(self, run: Run, on_passed: Callable[[], None]) -> None:
        # How many guardrails have yet to pass.
        self.pending = 0
        self._on_passed = on_passed
        # The check is a step, so a pause or a steer comes only once the user's message is in the history.
        self._step = run.step()
        self._decided = asyncio.Event()
        self._error: Exception | None = None

    def watched(self, guardrails: list[InputGuardrail[Any]]) -> list[InputGuardrail[Any]]:
        """The SDK must be about to run all of these."""
        return [
            self._watch(guardrail) if guardrail.run_in_parallel else guardrail for guardrail in guardrails
        ]

    def hold_pause(self) -> None:
        """The model can be ready before the guardrails' tasks have begun. It is no part of their step."""
        if self.pending and not self._decided.is_set():
            copy_context().run(self._step.enter)

    async def passed(self) -> None:
        if self.pending:
            await self._decided.wait()
        if self._error:
            raise self._error

    def _watch(self, guardrail: InputGuardrail[Any]) -> InputGuardrail[Any]:
        async def check(context: Any, agent: Agent[Any], input: Any) -> GuardrailFunctionOutput:
            if not self._decided.is_set():
                self._step.enter()
            try:
                result = await guardrail.run(agent, input, context)
            except Exception as error:
                self._note(error)
                raise
            self._note(InputGuardrailTripwireTriggered(result) if result.output.tripwire_triggered else None)
            return result.output

        self.pending += 1
        return replace(guardrail, guardrail_function=check, name=guardrail.get_name())

    def _note(self, error: Exception | None) -> None:
        # A handoff back to the first agent can run its guardrails again.
        if self._decided.is_set():
            return
        if error:
            self._error = error
            # The run is about to fail, and a pause must not come first.
            self._decided.set()
            return
        self.pending -= 1
        if not self.pending:
            self._on_passed()
            self._step.end()
            self._decided.set()
