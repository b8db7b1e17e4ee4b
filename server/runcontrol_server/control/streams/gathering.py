"""While streams are behind, a few more tokens would only make a small batch that nobody can send."""

from collections.abc import Callable

from runcontrol_server.contract.reports import Report, Text
from runcontrol_server.control.streams.permits import WritePermits

_MOST_CHARACTERS = 4096


class Gatherer:
    """Passes a run's reports on in order, and lets its tokens gather until the streams have caught up."""

    def __init__(self, permits: WritePermits, pass_on: Callable[[list[Report]], None]) -> None:
        self._permits = permits
        self._pass_on = pass_on
        self._held: Text | None = None
        self._size = 0

    def receive(self, reports: list[Report]) -> None:
        if len(reports) != 1 or not self._hold(reports[0]):
            self.flush(*reports)

    def flush(self, *later: Report) -> None:
        reports = [self._held, *later] if self._held else [*later]
        self._held, self._size = None, 0
        if reports:
            self._pass_on(reports)

    def _hold(self, report: Report) -> bool:
        if type(report) is not Text:
            return False
        self._size += sum(map(len, report.pieces))
        if self._size > _MOST_CHARACTERS:
            return False
        if self._held and self._held.message_id == report.message_id:
            self._held.pieces += report.pieces
        elif not self._held and self._permits.defer(self.flush):
            self._held = report
        else:
            return False
        return True
