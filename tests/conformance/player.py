"""The providers' stand-in, playing the scripts of `script.py` to a framework's real client."""

from tests import providers
from tests.conformance import script
from tests.harness import eventually

_PIECES = {
    "think": providers.Think,
    "say": providers.Say,
    "call": providers.Call,
    "usage": providers.Usage,
    "output": providers.Output,
    "pause": providers.Pause,
    "hang": providers.Hold,
    # No client retries this status.
    "fail": lambda: providers.Fail(400, "the model broke"),
}


def prompt_of(request):
    """A request as `script`'s entries, which leave out instructions and reasoning."""
    prompt = []
    for entry in request.entries:
        match entry:
            case providers.User(text):
                prompt.append(script.user(text))
            case providers.File(media_type, data):
                prompt.append(script.file(media_type, data or b""))
            case providers.Say(text):
                prompt.append(script.assistant(text))
            case providers.Call(name, args, call_id):
                prompt.append(script.call(call_id, name, args))
            case providers.Result(call_id, value):
                prompt.append(script.result(call_id, value))
    return prompt


class Player(providers.StandIn):
    """Start the server with its `env()`, and give it to each `Talk`."""

    def __init__(self):
        # Each request that was accepted, with its reply.
        self.played = []
        self._results_before_failure = None
        super().__init__(self._play)

    def _play(self, request):
        if sum(isinstance(entry, providers.Result) for entry in request.turn) == self._results_before_failure:
            self._results_before_failure = None
            return [providers.HttpError(400)]
        reply = [_PIECES[name](*arguments) for name, *arguments in script.next_actions(prompt_of(request))]
        self.played.append((request, reply))
        # The first `Usage` counts, so a reply whose script gives none has used nothing.
        return [*reply, providers.Usage(0, 0)]

    def fail_once_after(self, results):
        """Refuses the next request whose turn has that many tool results."""
        self._results_before_failure = results

    def watch(self, text):
        return ModelCalls(self, text)

    def forget(self):
        self._results_before_failure = None
        self.played.clear()
        self.refusals.clear()


class ModelCalls:
    """The calls of one run. A request names no run, so they are those since it began that have its text."""

    def __init__(self, player, text):
        self._player, self._text = player, text
        self._start, self._end = len(player.played), None

    def end(self):
        self._end = len(self._player.played)

    def _played(self):
        played = self._player.played[self._start : self._end]
        return [call for call in played if not self._text or providers.User(self._text) in call[0].entries]

    def reports(self):
        return [script.report(prompt_of(request), request.tools) for request, _ in self._played()]

    def until_held(self):
        def find_hold():
            assert self._player.refusals == []
            pieces = (piece for _, reply in self._played() for piece in reply)
            return next((piece for piece in pieces if isinstance(piece, providers.Hold)), None)

        hold = eventually(find_hold)
        assert hold.reached.wait(30)
        return hold
