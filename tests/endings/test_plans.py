import pytest

from runcontrol_server.ledger.endings import Audience, Endings
from runcontrol_server.ledger.ledger import Ledger


class Explaining:
    def __init__(self, database):
        self._database, self.steps = database, []

    async def fetch(self, sql, *parameters):
        self.steps += [row[3] for row in await self._database.fetch(f"EXPLAIN QUERY PLAN {sql}", *parameters)]
        return []


@pytest.mark.parametrize(
    ("audience", "search"),
    [
        (None, "endings_in_order (position>? AND position<?)"),
        (Audience.of("acme", ""), "endings_by_tenant (tenant=? AND position>? AND position<?)"),
        (
            Audience.of("acme", "ada"),
            "endings_by_user (tenant=? AND user_alias=? AND position>? AND position<?)",
        ),
    ],
)
async def test_sqlite_reads_only_the_endings_of_the_audience(path, audience, search):
    ledger = await Ledger.open(path)
    endings = Endings(database := Explaining(ledger.database), ledger.writer)
    await endings.read(audience, 1, 2)
    await endings.measure_page(audience, 1, 2)
    await ledger.close()
    assert sum(step.endswith(search) for step in database.steps) == 2, database.steps
    assert not any(step.startswith("SCAN") or "TEMP B-TREE" in step for step in database.steps)
