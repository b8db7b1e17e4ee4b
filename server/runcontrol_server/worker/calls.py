"""Follows a run's tool calls, to know which were cut off and which processes each has started."""

from runcontrol_server.system.processes import Process
from runcontrol_server.worker.activity import Activity, Surroundings


class ToolCalls:
    def __init__(self, activity: Activity, surroundings: Surroundings) -> None:
        self.any_was_cut_off = False
        self.processes_of_cut_off_calls: set[Process] = set()
        self._activity = activity
        self._surroundings = surroundings
        # Each call under way, with the processes that the worker had as it began.
        self._open: dict[str, list[Process]] = {}

    def forget_the_rest(self) -> None:
        self._open.clear()

    def begin(self, call_id: str) -> None:
        self._open[call_id] = self._surroundings.processes()

    def end(self, call_id: str, cut_off: bool) -> None:
        earlier_processes = self._open.pop(call_id, None)
        if earlier_processes is None:
            return
        if cut_off:
            self.any_was_cut_off = True
            self.processes_of_cut_off_calls.update(self._activity.processes(earlier_processes))
        else:
            self._activity.note_finished_call(earlier_processes)

    def cut_off_the_rest(self) -> None:
        for call_id in list(self._open):
            self.end(call_id, cut_off=True)
