"""Prints a stream of events: the answer on standard output, and all else on standard error."""

from runcontrol.cli import describe, terminal
from runcontrol.v1 import ledger_pb2 as ledger


class EventPrinter:
    def __init__(self, *, inputs: bool = False, endings: bool = False) -> None:
        self._inputs = inputs
        self._endings = endings
        self._speaking: str | None = None
        # The ids of the current run's messages that have been printed.
        self._shown: set[str] = set()
        self._at_line_start = True

    def print(self, run_id: str, event: ledger.Event) -> None:
        match event.WhichOneof("kind"):
            case "text_delta" if not event.text_delta.reasoning:
                self._speak(event.text_delta.message_id, event.text_delta.text)
            case "message_ended" if event.message_ended.withdrawn:
                self._take_back(event.message_ended.message_id, "The agent withdrew {} message.")
            case "message_ended" if event.message_ended.restarted:
                self._take_back(event.message_ended.message_id, "The run starts {} message again.")
            case "message_ended" if event.message_ended.HasField("text"):
                ended = event.message_ended
                if ended.message_id == self._speaking:
                    self._note("The agent replaced that message with:")
                self._speak(ended.message_id, ended.text)
            case "tool_call":
                self._note(f"→ {describe.call(event.tool_call)}")
            case "tool_result":
                self._note(f"← {describe.result(event.tool_result)}")
            case "artifact_saved":
                self._note(f"Saved {describe.blob(event.artifact_saved)}")
            # Those of ADK's REST API only repeat the run's other events.
            case "custom" if not event.custom.name.startswith("adk:rest:"):
                self._note(f"{event.custom.name}: {describe.short(event.custom.value_json)}")
            case "run_accepted":
                accepted = event.run_accepted
                if self._inputs and (accepted.text or accepted.data_json or not accepted.live):
                    answers = describe.count(len(accepted.resume), "answer") if accepted.resume else ""
                    proceed = "(proceed)" if accepted.proceed else ""
                    self._note(f"> {accepted.text or accepted.data_json or answers or proceed}")
                if accepted.queued:
                    self._note(f"Run {run_id} is queued.")
            case "heard":
                self._note(f"> {event.heard.text}")
            case "live_changed":
                state = ledger.LiveState.Name(event.live_changed.state).removeprefix("LIVE_STATE_").lower()
                self._note(f"The live call was {state}. {event.live_changed.reason}".strip())
            case "run_continued":
                self._note(describe.continuation(event.run_continued))
            case "run_stopping" if event.run_stopping.after_step:
                self._note("The run stops after this step.")
            case "run_ended":
                self.end_line()
                self._shown.clear()
                if event.run_ended.output_json:
                    terminal.say(event.run_ended.output_json)
                if self._endings:
                    self._note(f"Run {run_id} {describe.ending(event.run_ended)}")
            case "rewound":
                for text in describe.rewind(event.rewound):
                    self._note(text)
            case "undo_changed":
                self._note(describe.effect(event.undo_changed))
            case "queue_changed":
                self._note("The queue is held." if event.queue_changed.held else "The queue goes on.")
            case "title_set":
                self._note(f"The title is now: {event.title_set.title}")
            case "interrupts_declined":
                declined = event.interrupts_declined
                self._note(f"Declined {describe.count(len(declined.interrupt_ids), 'interrupt')}.")

    def end_line(self) -> None:
        if not self._at_line_start:
            terminal.write("\n")
            self._at_line_start = True

    def _speak(self, message_id: str, text: str) -> None:
        if message_id != self._speaking:
            self.end_line()
            self._speaking = message_id
            self._shown.add(message_id)
        if text:
            terminal.write(text)
            self._at_line_start = text.endswith("\n")

    def _take_back(self, message_id: str, sentence: str) -> None:
        if message_id in self._shown:
            self._note(sentence.format("that" if message_id == self._speaking else "an earlier"))

    def _note(self, text: str) -> None:
        self.end_line()
        terminal.note(text)
