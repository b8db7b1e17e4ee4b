"""Credentials, and the two ways of making any RPC with them."""

import ipaddress
import json
import struct
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import grpc
import httpx
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.message_factory import GetMessageClass

from runcontrol.v1 import run_control_pb2 as api
from tests.harness import AGENTS, error_info, new_id

SCRIPTED = f"{AGENTS / 'scripted.py'}:agent"
SERVICE = api.DESCRIPTOR.services_by_name["RunControl"]


def token_of(name):
    return f"{name}-0123456789abcdef"


def replace(path, text):
    """In one step, as Kubernetes does with a Secret."""
    new = path.with_suffix(".new")
    new.write_text(text)
    new.replace(path)
    return path


def write_callers(path, **callers):
    """Each has `token_of` its name, unless it is given another credential."""
    lines = []
    for name, fields in callers.items():
        token = {} if fields.keys() & {"token_sha256", "certificate"} else {"token": token_of(name)}
        lines += [
            "[[caller]]",
            *(f"{key} = {json.dumps(value)}" for key, value in {"name": name, **token, **fields}.items()),
        ]
    return replace(path, "\n".join(lines))


def startup_error(folder, *arguments):
    command = [sys.executable, "-m", "runcontrol", "serve", SCRIPTED, "--listen", "0", *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)
    (line,) = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 1
    return line


class Authority:
    def __init__(self, folder):
        self._folder = folder
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = new_id()
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.ca = self._sign(self._name, self._key, x509.BasicConstraints(True, None), usage)

    def _sign(self, name, key, *extensions, seconds=86_400):
        def named(text):
            return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

        now, day = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            named(self._name),
            named(name),
            key.public_key(),
            x509.random_serial_number(),
            now - day,
            now + timedelta(seconds=seconds),
        )
        for extension in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        path = self._folder / f"{new_id()}.crt"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        return path

    def issue(self, name, *others, passphrase=b"", key=None, seconds=86_400):
        """The paths of a certificate and its key."""
        key = key or ec.generate_private_key(ec.SECP256R1())
        cert = self._sign(
            name, key, *([x509.SubjectAlternativeName(others)] if others else []), seconds=seconds
        )
        lock = (
            serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
        )
        pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
        cert.with_suffix(".key").write_bytes(pem)
        return cert, cert.with_suffix(".key")

    def issue_server(self):
        return self.issue("server", x509.IPAddress(ipaddress.ip_address("127.0.0.1")))


class Denied(Exception):
    def __init__(self, code, message):
        super().__init__(code, message)
        self.code, self.message = code, message


class OverGrpc:
    """`call` gives the response, or a stream's first one, or raises `Denied`."""

    def __init__(self, server):
        self._channel = grpc.insecure_channel(server.address)

    def call(self, method, request, authorization):
        kind = self._channel.unary_stream if method.server_streaming else self._channel.unary_unary
        invoke = kind(
            f"/{SERVICE.full_name}/{method.name}", None, GetMessageClass(method.output_type).FromString
        )
        headers = [("authorization", authorization)] if authorization else []
        try:
            answer = invoke(request.SerializeToString(), metadata=headers)
            return next(answer) if method.server_streaming else answer
        except grpc.RpcError as error:
            assert error_info(error).domain == "runcontrol"
            raise Denied(error.code().name, error.details()) from None

    def close(self):
        self._channel.close()


class OverConnect:
    def __init__(self, server):
        self._http = httpx.Client(base_url=f"{server.http}/{SERVICE.full_name}", trust_env=False, timeout=60)

    def call(self, method, request, authorization):
        body, headers = request.SerializeToString(), {"content-type": "application/proto"}
        if method.server_streaming:
            body, headers = (
                struct.pack(">BI", 0, len(body)) + body,
                {"content-type": "application/connect+proto"},
            )
        if authorization:
            headers["authorization"] = authorization
        with self._http.stream("POST", method.name, content=body, headers=headers) as response:
            if response.is_error:
                error = json.loads(response.read())
            elif not method.server_streaming:
                return GetMessageClass(method.output_type).FromString(response.read())
            else:
                last, data = _first_frame(response)
                if not last:
                    return GetMessageClass(method.output_type).FromString(data)
                error = json.loads(data)["error"]
        raise Denied(error["code"].upper(), error["message"])

    def close(self):
        self._http.close()


def _first_frame(response):
    data = b""
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) >= (end := 5 + int.from_bytes(data[1:5])):
            return data[0] == 2, data[5:end]
    raise AssertionError("the stream has no frame")
