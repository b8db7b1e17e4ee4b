"""ADK stores credentials in events and state. They are kept out of the ledger, as a hosted run's are."""

from contextlib import suppress
from typing import Any

from google.adk.auth import AuthCredential
from google.adk.events import Event
from pydantic import ValidationError

from runcontrol_server.adapters.adk.credentials import Vault
from runcontrol_server.adapters.adk.open_calls import CREDENTIAL
from runcontrol_server.adapters.adk.temp import lasting
from runcontrol_server.agent import encodable


def _typed(value: Any) -> Any:
    """A store gives a credential back as plain JSON."""
    if isinstance(value, dict) and ("auth_type" in value or "authType" in value):
        with suppress(ValidationError):
            return AuthCredential.model_validate(value)
    return value


class Scrubber(Vault):
    """A vault without a run, which forgets its secrets when the session has been read."""

    def __init__(self) -> None:
        self.state = {}
        self._secrets = set()

    def _save(self) -> None:
        pass

    def values(self, state: dict[str, Any]) -> dict[str, Any]:
        """The entries that may be stored, as JSON values."""
        return self.sift({key: _typed(value) for key, value in encodable(lasting(state)).items()}, {})

    def event(self, event: Event) -> Event:
        for response in event.get_function_responses():
            if response.name == CREDENTIAL:
                self.learn(response.response)
        delta = event.actions.state_delta
        return self.scrub(event, self.values(delta) if delta else {})
