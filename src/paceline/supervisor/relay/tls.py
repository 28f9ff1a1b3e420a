"""Encrypts the relay. A launcher knows its host's certificate by the fingerprint in the key."""

import hashlib
import hmac
import os
import re
import socket
import ssl
import tempfile
import threading
from functools import cache

from .wire import CHUNK_BYTES

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def new_key(certificate: str) -> str:
    """Makes a host's key for one turn: `RANDOM.FINGERPRINT`."""
    found = _CERTIFICATE.search(certificate)
    suffix = "." + _fingerprint(ssl.PEM_cert_to_DER_cert(found[0])) if found else ""
    return os.urandom(32).hex() + suffix


def offers_tls(key: str) -> bool:
    """Returns False only for a host that has been running since before an upgrade."""
    return "." in key


def check_certificate(key: str, connection: ssl.SSLObject) -> None:
    shown = _fingerprint(connection.getpeercert(binary_form=True) or b"")
    if not hmac.compare_digest(shown, key.partition(".")[2]):
        raise ConnectionError("it does not have the certificate of the job's host")


@cache
def server_context(certificate: str, directory: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with tempfile.NamedTemporaryFile(buffering=0, dir=directory) as file:  # ssl reads only files
        file.write(certificate.encode())
        context.load_cert_chain(file.name)
    return context


@cache
def client_context() -> ssl.SSLContext:
    """Returns a context that trusts no authority. Call `check_certificate` before sending."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class DuplexClient:
    """A TLS client that, unlike `ssl.SSLSocket`, lets one thread send while another receives."""

    def __init__(self, connection: socket.socket, key: str) -> None:
        self._socket, self._lock = connection, threading.Lock()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = client_context().wrap_bio(self._incoming, self._outgoing)
        while True:
            try:
                self._tls.do_handshake()
                break
            except ssl.SSLWantReadError:
                connection.sendall(self._outgoing.read())
                if not self._fill():
                    raise EOFError("it closed the connection") from None
        check_certificate(key, self._tls)

    def sendall(self, data: bytes) -> None:
        with self._lock:
            self._tls.write(data)
            encrypted = self._outgoing.read()
        self._socket.sendall(encrypted)

    def recv(self, size: int) -> bytes:
        while True:
            try:
                with self._lock:
                    return self._tls.read(size)
            except ssl.SSLWantReadError:
                if not self._fill():
                    return b""

    def _fill(self) -> bool:
        data = self._socket.recv(CHUNK_BYTES)
        with self._lock:
            self._incoming.write(data)
        return bool(data)


def _fingerprint(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()
