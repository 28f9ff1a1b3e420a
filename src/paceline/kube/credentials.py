"""Loads the API server's address and our credentials, from a kubeconfig or inside a pod."""

import contextlib
import ipaddress
import logging
import math
import os
import ssl
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass, field, replace
from pathlib import Path

from paceline.errors import InputError, PacelineError

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TOKEN_FILE_SECONDS = 60


@dataclass(frozen=True)
class Credentials:
    server: str
    namespace: str
    tls: ssl.SSLContext
    authorization: str = field(repr=False)
    renew_at: float  # on the monotonic clock
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)

    def renewed(self, fresh: "Credentials") -> "Credentials":
        """Returns fresh credentials, unless the kubeconfig now names another server."""
        if fresh.server != self.server:
            return replace(self, renew_at=math.inf)
        # Connections are pooled by TLS context, so a new token alone must not change the context.
        tls = self.tls if fresh.authorization else fresh.tls
        return replace(self, tls=tls, authorization=fresh.authorization, renew_at=fresh.renew_at)


async def load_credentials(context: str | None) -> Credentials:
    return _of_pod() if context is None else await _of_context(context)


def _of_pod() -> Credentials:
    try:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        return Credentials(
            server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
            namespace=(_ACCOUNT / "namespace").read_text().strip(),
            tls=_tls(str(_ACCOUNT / "ca.crt")),
            authorization="Bearer " + (_ACCOUNT / "token").read_text().strip(),
            renew_at=time.monotonic() + _TOKEN_FILE_SECONDS,
        )
    except (KeyError, OSError):
        raise InputError(
            "this is not a pod with a service account's token; name a cluster with --context"
        ) from None


async def _of_context(context: str) -> Credentials:
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    if not any(os.path.isfile(os.path.expanduser(path)) for path in paths.split(os.pathsep)):
        raise InputError(
            f"cannot use the context {context}: there is no kubeconfig at {paths}; "
            "set KUBECONFIG to the right file"
        )
    # This import takes most of a second, and a pod does not need it.
    from kubernetes_asyncio.client import Configuration
    from kubernetes_asyncio.config import kube_config

    # It logs what it also raises.
    logging.getLogger(kube_config.__name__).disabled = True
    try:
        merged = kube_config.KubeConfigMerger(paths).config
        contexts = {
            each["name"]: each.value["context"]
            for each in (merged.value["contexts"] if merged else ())
        }
    except OSError as error:
        raise InputError(f"cannot read the kubeconfig {paths}: {error.strerror}") from None
    except Exception:
        # The parser's message would quote the file, which holds keys.
        raise InputError(f"{paths} is not a valid kubeconfig; try `kubectl config view`") from None
    if context not in contexts:
        known = ", ".join(map(str, contexts)) or "none"
        raise InputError(f"there is no context {context} in {paths}; it has {known}")
    found = Configuration()
    try:
        loader = await kube_config.load_kube_config(paths, context, found)
        tls = _tls(found.ssl_ca_cert, verify=found.verify_ssl)
        if found.cert_file:
            tls.load_cert_chain(found.cert_file, found.key_file)
    except Exception as error:
        raise PacelineError(
            f"cannot get the credentials of the context {context}: {error}"
        ) from None
    finally:
        # Otherwise copies of private keys stay in /tmp if the process is killed. The library has no
        # public way to delete them, which is why its version has an upper bound.
        kube_config._cleanup_temp_files()
    if not found.host or not found.host.startswith(("https://", "http://")):
        raise InputError(f"the context {context} in {paths} has no server, such as https://HOST")
    expiry = getattr(loader, "exec_plugin_expiry", None)
    life = expiry.timestamp() - time.time() if expiry else math.inf
    return Credentials(
        server=found.host.rstrip("/"),
        namespace=contexts[context].get("namespace") or "default",
        tls=tls,
        authorization=found.api_key.get("BearerToken", "").strip(),
        renew_at=time.monotonic() + max(life * 0.8, 1),
        server_name=found.tls_server_name,
        proxy=found.proxy or _proxy_for(found.host),
    )


def _tls(authority: str | None, *, verify: bool = True) -> ssl.SSLContext:
    tls = ssl.create_default_context(cafile=authority)
    # On since Python 3.13, this refuses the authorities of many clusters that kubectl accepts.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return tls


def _proxy_for(server: str) -> str | None:
    """Reads HTTPS_PROXY and NO_PROXY as kubectl does, which knows loopback and address ranges."""
    url, proxies = urllib.parse.urlsplit(server), urllib.request.getproxies_environment()
    if url.scheme not in proxies or url.hostname == "localhost":
        return None
    for exempt in ["127.0.0.0/8", "::1", *proxies.get("no", "").split(",")]:
        with contextlib.suppress(ValueError):
            network = ipaddress.ip_network(exempt.strip(), strict=False)
            if ipaddress.ip_address(url.hostname or "") in network:
                return None
    return None if urllib.request.proxy_bypass(url.netloc) else proxies[url.scheme]
