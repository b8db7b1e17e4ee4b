"""Finds where exchanges end in what a live model sends, and puts the caller's words into the right one."""

from google.adk.models.llm_response import LlmResponse
from google.genai import types


def words(content: types.Content | None) -> str:
    parts = (content and content.parts) or ()
    return "".join(part.text for part in parts if part.text and not part.thought)


def is_output(response: LlmResponse) -> bool:
    """A transcript that is not partial only repeats its pieces."""
    return bool(response.content or (response.output_transcription and response.partial))


def ends_exchange(response: LlmResponse) -> bool:
    return bool(response.turn_complete) and response.interaction_status != types.InteractionStatus.IN_PROGRESS


class Turns:
    """`read` gives the responses to act on, in the order in which to act on them. It does no I/O."""

    def __init__(self) -> None:
        # The calls that have no result yet, each with whether the model waits for it.
        self.owed: dict[str, bool] = {}
        self.answering = False
        # `interrupted` has come, and the `turn_complete` that follows it has not.
        self.interrupted = False
        # The model is in the middle of speaking, rather than waiting for a tool.
        self.speaking = False
        # The rest of the model's turn is not wanted.
        self._discarding = False
        self._hears_in_pieces = False
        self._pieces = ""
        # The pieces of the answer that ADK has not yet joined into an event.
        self._said = ""
        # What was heard during the answer. It is the late end of the question, or the start of a barge-in.
        self._held: list[LlmResponse] = []

    def read(self, response: LlmResponse) -> list[LlmResponse]:
        if response.input_transcription:
            return self._hear(response)
        if response.usage_metadata and not (response.content or response.turn_complete):
            return [response]
        # With no answer under way, only a turn that the caller never got can have been interrupted.
        if self._discarding or (response.interrupted and not self.answering):
            self._discarding = not response.turn_complete
            return []
        self.interrupted |= bool(response.interrupted)
        if response.turn_complete:
            return self._end_turn(response)
        self._note_words(response)
        if not is_output(response) or self.interrupted:
            return [response]
        calls = response.get_function_calls()
        self.answering, self.speaking = True, not calls
        if not calls:
            self.owed = {id: waits for id, waits in self.owed.items() if waits}
        return [*self._release(), *self._finish_hearing(), response]

    def supersede(self) -> None:
        """The caller has typed over the answer, and the model has yet to learn of it."""
        self._discarding |= self.speaking or self.interrupted
        self._pieces = ""
        self._end_exchange()

    def lose_connection(self) -> list[LlmResponse]:
        self._discarding = self.speaking = False
        text, self._said = self._said, ""
        content = types.Content(role="model", parts=[types.Part(text=text)])
        said = [LlmResponse(content=content, partial=False)] if text else []
        if self.interrupted:
            return [*said, *self._end_turn(LlmResponse(turn_complete=True))]
        return [*self._release(), *self._finish_hearing(), *said]

    def _note_words(self, response: LlmResponse) -> None:
        transcript = response.output_transcription
        if text := transcript.text if transcript else words(response.content):
            self._said = self._said + text if response.partial else ""

    def _hear(self, response: LlmResponse) -> list[LlmResponse]:
        """ADK joins the pieces only once the answer is over, which is too late for history and guardrails."""
        self._hears_in_pieces |= bool(response.partial)
        if self._hears_in_pieces and not response.partial:
            return [] if self.answering else self._finish_hearing()
        self._held.append(response)
        return [] if self.answering else self._release()

    def _release(self) -> list[LlmResponse]:
        held, self._held = self._held, []
        for response in held:
            if response.partial and response.input_transcription:
                self._pieces += response.input_transcription.text or ""
        return held

    def _finish_hearing(self) -> list[LlmResponse]:
        text, self._pieces = self._pieces, ""
        if not text:
            return []
        return [LlmResponse(input_transcription=types.Transcription(text=text, finished=True), partial=False)]

    def _end_turn(self, response: LlmResponse) -> list[LlmResponse]:
        self.speaking = False
        if self.interrupted:
            self._end_exchange()
            response.interaction_status = None
            return [response, *self._release()]
        if self.owed:
            # Gemini 2 ends its turn when it calls a tool, and answers in another.
            response.interaction_status = types.InteractionStatus.IN_PROGRESS
        if ends_exchange(response):
            self._end_exchange()
        return [*self._release(), *self._finish_hearing(), response]

    def _end_exchange(self) -> None:
        self.answering = self.interrupted = self.speaking = False
        self.owed, self._said = {}, ""
