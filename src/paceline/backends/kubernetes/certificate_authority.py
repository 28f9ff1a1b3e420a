"""Issues and renews the certificates by which supervisors recognize their operator."""

import base64
import logging
import ssl
import tempfile
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from paceline.backends.certificates import Pair, encode, issue
from paceline.json_types import Json
from paceline.kube.api import Api
from paceline.kube.resources import SECRETS
from paceline.protocol.messages import SERVER_NAME

log = logging.getLogger(__name__)
AUTHORITY_SECRET = "paceline-authority"
_AUTHORITY_LIFE, _AUTHORITY_MARGIN = timedelta(days=3650), timedelta(days=365)
_SERVER_LIFE, _SERVER_MARGIN = timedelta(days=30), timedelta(days=15)


def _decode(secret: Json) -> Pair | None:
    try:
        certificate, key = (base64.b64decode(secret["data"][k]) for k in ("tls.crt", "tls.key"))
        loaded = serialization.load_pem_private_key(key, None)
        if isinstance(loaded, ec.EllipticCurvePrivateKey):
            return x509.load_pem_x509_certificate(certificate), loaded
    except (KeyError, TypeError, ValueError):
        pass
    return None


def _lasts(pair: Pair | None, margin: timedelta) -> bool:
    return pair is not None and pair[0].not_valid_after_utc > datetime.now(UTC) + margin


class Authority:
    def __init__(self, api: Api, namespace: str) -> None:
        self.certificate = ""
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.minimum_version = ssl.TLSVersion.TLSv1_3
        self.context.num_tickets = 0  # supervisors resume no sessions
        self._api, self._namespace = api, namespace
        self._server: Pair | None = None

    async def refresh(self) -> bool:
        """Renews the certificates. Returns True if running pods must be told of a new authority."""
        authority = await self._load()
        certificate = encode(authority)["tls.crt"].decode()
        changed = certificate != self.certificate
        if changed or not _lasts(self._server, _SERVER_MARGIN):
            self._server = issue(SERVER_NAME, _SERVER_LIFE, authority)
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # ssl reads only from files
                file.write(b"".join(encode(self._server).values()))
                self.context.load_cert_chain(file.name)
        self.certificate = certificate
        return changed

    async def _load(self) -> Pair:
        blank: Json = {"metadata": {"namespace": self._namespace, "name": AUTHORITY_SECRET}}
        secret = await self._api.find(SECRETS, self._namespace, AUTHORITY_SECRET) or blank
        if (pair := _decode(secret)) and _lasts(pair, _AUTHORITY_MARGIN):
            return pair
        log.info("creating a new certificate authority")
        pair = issue("Paceline", _AUTHORITY_LIFE, None)
        secret["data"] = {
            name: base64.b64encode(pem).decode() for name, pem in encode(pair).items()
        }
        await self._api.write(SECRETS, secret)
        return pair
