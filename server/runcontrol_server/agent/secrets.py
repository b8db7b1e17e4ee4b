"""Values that must last from run to run, and must never be stored."""

from runcontrol_server.agent.host import Host
from runcontrol_server.agent.values import within
from runcontrol_server.contract import limits
from runcontrol_server.contract.reports import SetSecret


class Secrets:
    """Texts by name, in the server's memory. They follow rewinds, and `user:` names are shared, as state is.

    They are lost when the server ends, and other replicas do not have them.
    """

    def __init__(self, host: Host, values: dict[str, str]) -> None:
        self._host = host
        self._values = values

    def get(self, name: str) -> str | None:
        return self._values.get(name)

    def set(self, name: str, value: str) -> None:
        if self._values.get(name) != value:
            values = {**self._values, name: value}
            size = sum(len(key.encode()) + len(text.encode()) for key, text in values.items())
            within(limits.SECRETS, size, "The run's secrets")
            self._values = values
            self._host.send(SetSecret(name, value), len(value))
