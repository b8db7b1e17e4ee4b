"""Keeps credentials out of the ledger. They live in the server's memory, and are asked for again if lost."""

import json
from collections.abc import Iterator
from typing import Any

from google.adk.agents import Context
from google.adk.auth import AuthConfig, AuthCredential
from google.adk.auth.credential_service.base_credential_service import BaseCredentialService
from google.adk.events import Event
from pydantic.alias_generators import to_camel
from pydantic_core import to_json, to_jsonable_python

from runcontrol_server.adapters.adk.open_calls import CREDENTIAL
from runcontrol_server.agent import Run

_FIELDS = (
    *("access_token", "api_key", "auth_code", "auth_response_uri", "client_secret"),
    *("id_token", "password", "private_key", "refresh_token", "token", "additional_headers"),
)
_SECRET_FIELDS = {*_FIELDS, *map(to_camel, _FIELDS)}
# A PKCE verifier, which is useless without the code and must outlast a restart as its interrupt does.
_VERIFIER_KEY = "adk_oauth_credential:"
# A shorter secret would match innocent text.
_SHORTEST = 6
_VAULT = "adk:vault"


def jsonable(value: Any) -> Any:
    return to_jsonable_python(value, serialize_unknown=True, bytes_mode="base64", inf_nan_mode="null")


def _is_cached_token(key: str, value: Any) -> bool:
    """ADK's Google and OpenAPI toolsets cache their tokens in state."""
    if key.endswith("_token_cache"):
        return isinstance(value, str) and '"token"' in value
    return key.endswith("_existing_exchanged_credential") and value is not None


def _secrets_in(value: Any, secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, secret or key in _SECRET_FIELDS)
    elif secret and isinstance(value, str) and len(value) >= _SHORTEST:
        yield value


class Vault:
    """A conversation's secrets, and the state that holds them. Each run inherits from the one before."""

    def __init__(self, run: Run) -> None:
        self.run = run
        state, secrets = json.loads(run.secrets.get(_VAULT) or "[{}, []]")
        self.state: dict[str, Any] = state
        self._secrets: set[str] = set(secrets)

    def learn(self, credential: Any) -> None:
        self._secrets.update(_secrets_in(jsonable(credential)))
        self._save()

    def redact(self, value: Any) -> Any:
        """Takes a JSON value."""
        if not self._secrets:
            return value
        if isinstance(value, dict):
            return {key: self.redact(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.redact(item) for item in value]
        if isinstance(value, str):
            for secret in sorted(self._secrets, key=len, reverse=True):
                value = value.replace(secret, "[secret]")
        return value

    def sift(self, delta: dict[str, Any], state: dict[str, Any]) -> dict[str, Any]:
        """Keeps the secret entries of a change to `state`, and gives the rest as JSON values."""
        if self._secrets:
            # ADK leaves here the tokens that it got in exchange for a code.
            for value in state.values():
                if isinstance(value, AuthCredential):
                    self.learn(value)
        public = {}
        for key, value in delta.items():
            plain = jsonable(value)
            is_credential = isinstance(value, AuthCredential) and not key.startswith(_VERIFIER_KEY)
            if is_credential or _is_cached_token(key, plain) or self.redact(plain) != plain:
                self.state[key] = plain
                self.learn(plain)
            else:
                self.state.pop(key, None)
                public[key] = plain
        self._save()
        return public

    def scrub(self, event: Event, state_delta: dict[str, Any]) -> Event:
        """The event as it may be stored."""
        if state_delta or event.actions.state_delta:
            actions = event.actions.model_copy(update={"state_delta": state_delta})
            event = event.model_copy(update={"actions": actions})
        if event.author == "user" and any(
            response.name == CREDENTIAL for response in event.get_function_responses()
        ):
            event = event.model_copy(deep=True)
            for response in event.get_function_responses():
                if response.name == CREDENTIAL:
                    response.response = {}
        if self._secrets:
            plain = event.model_dump(mode="json", exclude_none=True, fallback=str)
            if (redacted := self.redact(plain)) != plain:
                event = Event.model_validate_json(to_json(redacted))
        return event

    def _save(self) -> None:
        if self.state or self._secrets or self.run.secrets.get(_VAULT):
            self.run.secrets.set(_VAULT, json.dumps([self.state, sorted(self._secrets)]))


class Credentials(BaseCredentialService):
    """A credential is the user's, or the session's if it has none."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._secrets = vault.run.secrets

    async def load_credential(
        self, auth_config: AuthConfig, callback_context: Context
    ) -> AuthCredential | None:
        kept = json.loads(self._secrets.get(_name(auth_config)) or "null")
        self._vault.learn(kept)
        return None if kept is None else AuthCredential.model_validate(kept)

    async def save_credential(self, auth_config: AuthConfig, callback_context: Context) -> None:
        self._vault.learn(auth_config.exchanged_auth_credential)
        self._secrets.set(_name(auth_config), json.dumps(jsonable(auth_config.exchanged_auth_credential)))


def _name(auth_config: AuthConfig) -> str:
    return f"user:adk:{auth_config.credential_key}"
