"""Turns what the adapter has stored into what ADK sends: names in camel case, and no credentials."""

from functools import lru_cache
from typing import Any, Final

from pydantic.alias_generators import to_camel

# The fields of ADK's and genai's types whose own keys are not renamed, since most are the app's.
VERBATIM: Final = frozenset({
    "additional_headers", "agent_state", "args", "artifact_delta", "cache_metadata", "custom_metadata",
    "output", "part_metadata", "payload", "response", "set_model_response", "state_delta",
})  # fmt: skip
# The fields whose keys are the ids of calls, and whose values are ADK's types.
BY_CALL: Final = frozenset({"requested_auth_configs", "requested_tool_confirmations"})

_INTERNAL: Final = "__adk_internal_"
_CREDENTIAL_CALL: Final = "adk_request_credential"


def _spellings(*names: str) -> frozenset[str]:
    return frozenset((*names, *map(to_camel, names)))


SECRET_KEYS: Final = _spellings(
    "access_token", "additional_headers", "api_key", "auth_code", "auth_response_uri", "client_secret",
    "code_verifier", "id_token", "password", "private_key", "private_key_id", "refresh_token", "token",
)  # fmt: skip
_CARRIERS: Final = _spellings("exchanged_auth_credential", "raw_auth_credential", "requested_auth_configs")
_AUTH_TYPES: Final = ("apikey", "http", "oauth2", "openidconnect", "serviceaccount")


@lru_cache(maxsize=2048)
def _camel(name: str) -> str:
    return to_camel(name.removesuffix("_")) if "_" in name else name


def in_camel_case(value: Any) -> Any:
    if isinstance(value, list):
        return [in_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {_camel(name): _field(name, item) for name, item in value.items()}


def _field(name: str, value: Any) -> Any:
    if not isinstance(value, dict | list) or name in VERBATIM or name == "additionalHeaders":
        return value
    if name in BY_CALL and isinstance(value, dict):
        return {id: in_camel_case(item) for id, item in value.items()}
    if name == "auth_scheme" and isinstance(value, dict):
        # These are OpenAPI's types, which rename only the words that Python keeps for itself.
        return {key.removesuffix("_"): item for key, item in value.items()}
    return in_camel_case(value)


def _is_auth_type(value: Any) -> bool:
    return isinstance(value, str) and value.replace("_", "").lower() in _AUTH_TYPES


def redacted(value: Any, in_credential: bool = False) -> Any:
    """Without the secret fields of the credentials in it, by ADK's rules."""
    if isinstance(value, list):
        return [redacted(item, in_credential) for item in value]
    if not isinstance(value, dict):
        return value
    if in_credential or _is_auth_type(value.get("authType")) or _is_auth_type(value.get("auth_type")):
        return {key: redacted(item, True) for key, item in value.items() if key not in SECRET_KEYS}
    is_request = value.get("name") == _CREDENTIAL_CALL
    return {
        key: redacted(item, key in _CARRIERS or (is_request and key in ("args", "response")))
        for key, item in value.items()
    }


def may_have_credentials(data: bytes) -> bool:
    """Most events do not, which is far quicker to see in their text."""
    return b"auth" in data or b"Auth" in data or _CREDENTIAL_CALL.encode() in data


def public_event(stored: dict[str, Any]) -> dict[str, Any]:
    event: dict[str, Any] = in_camel_case(stored)
    metadata = event.get("customMetadata") or {}
    if any(key.startswith(_INTERNAL) for key in metadata):
        del event["customMetadata"]
        if public := {key: value for key, value in metadata.items() if not key.startswith(_INTERNAL)}:
            event["customMetadata"] = public
    return event


def new_event(id: str, invocation_id: str, author: str, time: float, **fields: Any) -> dict[str, Any]:
    """In the stored form, with the fields that ADK never leaves out."""
    actions: dict[str, Any] = {name: {} for name in ("state_delta", "artifact_delta", *sorted(BY_CALL))}
    return {
        **fields,
        "id": id,
        "invocation_id": invocation_id,
        "author": author,
        "actions": actions | fields.get("actions", {}),
        "node_info": {"path": ""},
        "timestamp": time,
    }
