"""Parts that the client's tests share."""

import datetime
import inspect
import os
import signal
import sys
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from runcontrol import AsyncRunStream
from tests.client import agents
from tests.harness import AGENTS, eventually

COMMAND = str(Path(sys.executable).with_name("runcontrol"))
BOOKING = f"booking={AGENTS}/booking.py:agent"
SHELL = f"{Path(__file__).with_name('shell.py')}:shell"


def targets():
    functions = inspect.getmembers(agents, inspect.isfunction)
    return [f"{agents.__file__}:{name}" for name, each in functions if each.__module__ == agents.__name__]


def environment(server, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RUNCONTROL_")}
    return {**inherited, "RUNCONTROL_ADDRESS": server.address, **variables}


def kinds(events):
    return [event.WhichOneof("kind") for event in events]


def self_signed(folder, name):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (folder / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return folder / f"{name}.crt", folder / f"{name}.key"


class Gate:
    """A file that the agents `gated` and `builder` wait for."""

    def __init__(self, path):
        self.text = str(path)

    def open(self):
        Path(self.text).touch()

    @property
    def builds(self):
        """The worker of each build that the agent `builder` has begun."""
        notes = Path(f"{self.text}.builds")
        return [int(pid) for pid in notes.read_text().split()] if notes.exists() else []

    def kill_builder(self):
        os.kill(eventually(lambda: self.builds)[-1], signal.SIGKILL)

    @property
    def agent_stopped(self):
        return Path(f"{self.text}.stopped").exists()


class Bookings:
    """The folder in which the agent `booking` notes what it books and takes back."""

    def __init__(self, folder):
        self._folder = folder

    def text(self, names):
        return f"{self._folder} {names}"

    def release(self, name):
        (self._folder / name).touch()

    @property
    def log(self):
        log = self._folder / "log"
        return " ".join(log.read_text().split()) if log.exists() else ""


class Bridged:
    """An AsyncClient or its stream behind the blocking interface, so that one test serves both clients."""

    def __init__(self, inner, portal):
        self._inner, self._portal = inner, portal

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        if not inspect.ismethod(value):
            return value

        def call(*arguments, **options):
            result = value(*arguments, **options)
            if inspect.iscoroutine(result):
                return self._portal.call(lambda: result)
            if inspect.isasyncgen(result):
                return self._items(result)
            return Bridged(result, self._portal) if isinstance(result, AsyncRunStream) else result

        return call

    def _items(self, iterator):
        async def step():
            return await anext(iterator, None)

        while (item := self._portal.call(step)) is not None:
            yield item

    def __iter__(self):
        return self._items(aiter(self._inner))

    def __enter__(self):
        self.__aenter__()
        return self

    def __exit__(self, *exception):
        self.__aexit__(*exception)
