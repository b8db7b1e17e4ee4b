"""The webhook's secrets, and the headers that are signed with them."""

import base64
import hmac
import os
import time
from collections.abc import Callable
from pathlib import Path

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.edges.auth.files import WatchedFiles

VARIABLE = "RUNCONTROL_WEBHOOK_SECRET"
_HOW = 'Make one with: echo "whsec_$(openssl rand -base64 32)"'


def _keys(text: str) -> list[bytes]:
    """Its errors are logged, so they quote nothing."""
    keys = []
    for secret in text.replace(",", " ").split():
        encoded = secret.removeprefix("whsec_").rstrip("=")
        try:
            keys.append(base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True))
        except ValueError:
            keys.append(b"")
    if not keys or not all(24 <= len(key) <= 64 for key in keys):
        raise ValueError(f"a webhook secret is whsec_ and then 24 to 64 random bytes in base64. {_HOW}")
    return keys


class Signer:
    """It signs with every secret that it has, so a receiver can move from one to the next."""

    def __init__(self, file: Path | None) -> None:
        # Workers inherit the environment, and an agent's tool may print it.
        text = os.environ.pop(VARIABLE, "")
        self._keys: Callable[[], list[bytes]]
        if file and text:
            raise StartupError(f"Give --webhook-secret-file or {VARIABLE}, not both")
        if file:
            self._keys = WatchedFiles(lambda: _keys(file.read_text("utf-8-sig")), file).get
        elif text:
            try:
                self._keys = _keys(text).copy
            except ValueError as error:
                raise StartupError(f"Cannot use {VARIABLE}: {error}") from None
        else:
            raise StartupError(f"--webhook needs a secret, in --webhook-secret-file or {VARIABLE}. {_HOW}")

    def headers(self, message_id: str, body: bytes) -> dict[str, str]:
        now = str(int(time.time()))
        signed = f"{message_id}.{now}.".encode() + body
        signatures = (base64.b64encode(hmac.digest(key, signed, "sha256")).decode() for key in self._keys())
        return {
            "webhook-id": message_id,
            "webhook-timestamp": now,
            "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
        }
