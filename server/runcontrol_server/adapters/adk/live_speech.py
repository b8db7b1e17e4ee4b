"""What is said in a live call, as the messages of its exchanges."""

from google.adk.events import Event
from google.genai import types

from runcontrol_server.adapters.adk.history import text_of
from runcontrol_server.adapters.adk.live_exchanges import Exchanges
from runcontrol_server.adapters.adk.speech import Speech


class LiveSpeech:
    """An answer stays open after its last word. The caller may yet cut it off while it is being played."""

    def __init__(self, exchanges: Exchanges, checks_events: bool) -> None:
        self._run = exchanges.run
        self._exchanges = exchanges
        # A plugin can mask a text only when it has all of it, so no piece may be stored before.
        self._streams = not checks_events
        # Whether each open message has all its text, by its author and whether it is reasoning.
        self._open: dict[tuple[str, bool], bool] = {}
        self._has_heard = False
        self._hearing_pieces = False
        exchanges.on_end.append(self._end_exchange)

    def stream(self, event: Event) -> None:
        """Takes a partial event."""
        if not self._streams:
            return
        if heard := event.input_transcription:
            self._hear(heard.text or "")
            self._hearing_pieces = True
        elif said := event.output_transcription:
            self._say(event.author, said.text or "", reasoning=False)
        for part in (event.content and event.content.parts) or ():
            self._say(event.author, part.text or "", reasoning=bool(part.thought))

    def finish(self, event: Event) -> None:
        """Takes an event as it is stored."""
        if event.input_transcription:
            if not self._hearing_pieces:
                self._hear(text_of(event))
            self._hearing_pieces = False
        if event.author == "user":
            return
        if event.turn_complete and event.content:
            # A guardrail's reply takes the place of what it has blocked.
            self._open.pop(key := (event.author, False), None)
            self._run.end_message(text_of(event), author=event.author, key=key)
            return
        for reasoning in True, False:
            key = event.author, reasoning
            if text := text_of(event, thought=reasoning):
                if self._open.get(key, True):
                    self._say(event.author, text, reasoning)
                self._open[key] = True
        if event.get_function_calls():
            for key in list(self._open):
                self._end(key)
        self._emit_the_rest(event)

    def _emit_the_rest(self, event: Event) -> None:
        """Sources and code become the same custom events as in a text run."""
        parts = [part for part in (event.content and event.content.parts) or () if not part.text]
        # Gemini 3 ends every turn with empty metadata.
        sources = event.grounding_metadata if event.grounding_metadata != types.GroundingMetadata() else None
        if sources or event.citation_metadata or parts:
            rest = {"content": types.Content(parts=parts), "grounding_metadata": sources}
            Speech(self._run).finish(event.model_copy(update=rest))

    def _hear(self, text: str) -> None:
        needs_space = self._has_heard and not self._hearing_pieces and not text[:1].isspace()
        self._has_heard = True
        self._exchanges.write(lambda run: run.hear(" " * needs_space + text))

    def _say(self, author: str, text: str, reasoning: bool) -> None:
        key = author, reasoning
        if text:
            if self._open.get(key):
                self._end(key)
            self._open[key] = False
            self._run.say(text, author=author, reasoning=reasoning, key=key)

    def _end(self, key: tuple[str, bool]) -> None:
        del self._open[key]
        self._run.end_message(author=key[0], key=key)

    def _end_exchange(self) -> None:
        self._open.clear()
        self._has_heard = self._hearing_pieces = False
