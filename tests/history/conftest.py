from tests.ledger.conftest import sql_on  # noqa: F401
