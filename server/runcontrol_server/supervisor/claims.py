"""The claims that have no worker yet, and the order in which they get one.

A claim is queued, then granted, then ready once its run is prepared. Nothing here walks a queue. The queues
are OrderedDicts because a plain dict finds its first key more slowly for each one that has been removed.
"""

from collections import OrderedDict
from collections.abc import Iterator

from runcontrol_server.supervisor.placement import Claim
from runcontrol_server.supervisor.shares import Shares
from runcontrol_server.supervisor.worker import Worker


class TenantQueues:
    """A queue of claims for each tenant that has any."""

    def __init__(self) -> None:
        self.tenants: OrderedDict[str, OrderedDict[Claim, None]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Claim]:
        return (claim for claims in self.tenants.values() for claim in claims)

    def length_of(self, tenant: str) -> int:
        return len(self.tenants.get(tenant, ()))

    def first_of(self, tenant: str) -> Claim | None:
        return next(iter(self.tenants.get(tenant, ())), None)

    def append(self, claim: Claim) -> None:
        self.tenants.setdefault(claim.tenant, OrderedDict())[claim] = None
        self._length += 1

    def remove(self, claim: Claim) -> bool:
        """Tells whether it was here."""
        if claim not in (claims := self.tenants.get(claim.tenant, OrderedDict())):
            return False
        del claims[claim]
        self._length -= 1
        if not claims:
            del self.tenants[claim.tenant]
        return True


class Claims:
    """The next grant is for the tenant that holds least, and tenants that hold the same take turns."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self.queued = TenantQueues()
        # Their runs have begun without a grant, as a resume does. They go ahead of their tenant's queue.
        self.begun = TenantQueues()
        self.granted: set[Claim] = set()
        self.ready = TenantQueues()
        # The tenants that wait for a grant and are below their cap, by how much they hold.
        self._waiting: dict[int, OrderedDict[str, None]] = {}
        self._ranks: dict[str, int] = {}

    @property
    def least_held(self) -> int | None:
        """What the tenant that is next holds, if any waits for a worker rather than for its own cap."""
        return min(self._waiting, default=None)

    @property
    def without_worker(self) -> int:
        return len(self.queued) + len(self.begun) + len(self.ready)

    def active_runs(self, tenant: str) -> int:
        return self._shares.runs[tenant] + self.queued.length_of(tenant) + self.begun.length_of(tenant)

    def add(self, claim: Claim) -> None:
        self._shares.has_tenants |= bool(claim.tenant)
        self.queued.append(claim)
        self._rank(claim.tenant)

    def make_ready(self, claim: Claim) -> None:
        if self.queued.remove(claim):
            self.begun.append(claim)
        else:
            self.granted.remove(claim)
            self.ready.append(claim)

    def grant(self, claim: Claim) -> None:
        if self.queued.remove(claim):
            self.granted.add(claim)
        else:
            self.begun.remove(claim)
            self.ready.append(claim)
        self._shares.add_runs(claim.tenant, 1)
        self._rank(claim.tenant)
        claim.granted.set_result(None)

    def grant_next(self, free: float) -> bool:
        """Tells whether there was a claim that could have one of the `free` workers."""
        if (held := self.least_held) is None or not self._shares.may_take_worker(held, free):
            return False
        tenant = next(iter(self._waiting[held]))
        claim = self.begun.first_of(tenant) or self.queued.first_of(tenant)
        assert claim
        self.grant(claim)
        return True

    def remove(self, claim: Claim) -> None:
        if not (self.queued.remove(claim) or self.begun.remove(claim)):
            self.granted.discard(claim)
            self.ready.remove(claim)
            self._shares.add_runs(claim.tenant, -1)
        self._rank(claim.tenant)

    def recount(self, worker: Worker) -> None:
        """Call it when a worker's state or number of runs has changed."""
        if worker.tenant is not None:
            self._shares.recount(worker)
            self._rank(worker.tenant)

    def _rank(self, tenant: str) -> None:
        has_claims = tenant in self.queued.tenants or tenant in self.begun.tenants
        rank = self._shares.held(tenant) if has_claims and not self._shares.is_at_cap(tenant) else None
        if rank == (earlier := self._ranks.get(tenant)):
            return
        if earlier is not None:
            del self._waiting[earlier][tenant], self._ranks[tenant]
            if not self._waiting[earlier]:
                del self._waiting[earlier]
        if rank is not None:
            self._ranks[tenant] = rank
            self._waiting.setdefault(rank, OrderedDict())[tenant] = None
