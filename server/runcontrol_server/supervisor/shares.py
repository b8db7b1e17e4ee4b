"""What each tenant holds of the server, and whether it may have more."""

from collections import Counter

from runcontrol_server.supervisor.states import WorkerState
from runcontrol_server.supervisor.worker import Worker

# A tenant leaves one place free for every this many that it holds.
_HELD_FOR_EACH_LEFT = 8


class Shares:
    def __init__(self, most_runs: int | None) -> None:
        self.most_runs = most_runs
        # Without tenants there is nobody to leave room for.
        self.has_tenants = False
        # Runs count from the grant of their claims until their workers have let go of them.
        self.runs: Counter[str] = Counter()
        self._reserved: Counter[str] = Counter()
        # What each worker adds to those two.
        self._counted: dict[Worker, tuple[int, int]] = {}

    def held(self, tenant: str) -> int:
        return self.runs[tenant] + self._reserved[tenant]

    def is_at_cap(self, tenant: str) -> bool:
        return self.most_runs is not None and self.runs[tenant] >= self.most_runs

    def leaves_room(self, held: int, free: float) -> bool:
        """Whether a tenant that holds `held` places may take one of the `free` ones.

        No run is stopped to make room, so the room for a newcomer has to be left beforehand. The last
        place is for a tenant that has none.
        """
        return free >= 1 + (held / _HELD_FOR_EACH_LEFT if self.has_tenants else 0)

    def may_take_worker(self, held: int, free: float) -> bool:
        """An operator who has set a cap has said how much a tenant may take."""
        return free >= 1 if self.most_runs else self.leaves_room(held, free)

    def add_runs(self, tenant: str, number: int) -> None:
        _add(self.runs, tenant, number)

    def recount(self, worker: Worker) -> None:
        if worker.tenant is None:
            return
        earlier_runs, earlier_reserved = self._counted.pop(worker, (0, 0))
        runs = 0 if worker.state in (WorkerState.KEEPING, WorkerState.GONE) else len(worker.runs)
        reserved = int(worker.state is WorkerState.RESERVED)
        if runs or reserved:
            self._counted[worker] = runs, reserved
        _add(self.runs, worker.tenant, runs - earlier_runs)
        _add(self._reserved, worker.tenant, reserved - earlier_reserved)


def _add(counts: Counter[str], tenant: str, number: int) -> None:
    """Keeps no entry for a tenant that has nothing, since there is no limit to how many come and go."""
    counts[tenant] += number
    if not counts[tenant]:
        del counts[tenant]
