"""The edge knows ADK's types without importing them. These tests fail when a new ADK changes that."""

import json
import random
from typing import Any, get_args, get_origin

import pytest
from google.adk.auth import AuthCredential
from google.adk.auth.auth_credential import _CREDENTIAL_SECRET_KEYS, _redact_credential_secrets
from google.adk.events import Event
from google.genai import types
from pydantic import BaseModel

from runcontrol_server.edges.adk import bodies, wire


def fields_of(kind, seen):
    """Each field that the type can hold, at any depth, but for what is inside those that are verbatim."""
    if isinstance(kind, type) and issubclass(kind, BaseModel) and kind not in seen:
        seen.add(kind)
        for name, field in kind.model_fields.items():
            yield name, field
            if name not in wire.VERBATIM:
                yield from fields_of(field.annotation, seen)
    for argument in get_args(kind):
        yield from fields_of(argument, seen)


def is_free(kind):
    return kind is Any or get_origin(kind) is dict or any(map(is_free, get_args(kind)))


def test_every_field_of_an_event_gets_adks_name_and_no_key_of_the_apps_is_renamed():
    fields = list(fields_of(Event | AuthCredential, set()))
    assert len(fields) > 200
    for name, field in fields:
        assert list(wire.in_camel_case({name: 1})) == [field.alias]
        assert not is_free(field.annotation) or name in wire.VERBATIM | wire.BY_CALL


@pytest.mark.parametrize("name", ["Content", "Part", "Blob", "FileData", "FunctionResponse"])
def test_a_body_takes_the_fields_that_genai_does(name):
    assert getattr(bodies, name).model_fields.keys() == getattr(types, name).model_fields.keys()


def test_credentials_are_redacted_as_adk_does():
    assert wire.SECRET_KEYS == _CREDENTIAL_SECRET_KEYS
    chance = random.Random(1)
    keys = ["authType", "auth_type", "name", "args", "response", "authConfig", "rawAuthCredential", "other"]
    keys += ["exchanged_auth_credential", "token", "client_secret"]
    leaves = ["apiKey", "OAUTH2", "open_id_connect", "adk_request_credential", "text", 1]

    def value(depth):
        if not depth or chance.random() < 0.3:
            return chance.choice(leaves)
        inner = {key: value(depth - 1) for key in chance.sample(keys, 4)}
        return [inner] if chance.random() < 0.2 else inner

    for _ in range(1000):
        given = value(3)
        expected = _redact_credential_secrets(given)
        ours = wire.redacted(given)
        assert _redact_credential_secrets(ours) == ours
        # The edge takes all the arguments of ADK's own call for a credential.
        assert ours == expected or "adk_request_credential" in str(given)
        assert expected == given or wire.may_have_credentials(json.dumps(given).encode())
