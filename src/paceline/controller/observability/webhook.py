"""Sends requests to the one URL that the controller's owner has set. The URL is a secret."""

import asyncio
import importlib
import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from paceline import __version__
from paceline.errors import InputError
from paceline.json_types import Json

_AT_ONCE = 8
_TIMEOUT_SECONDS = 10


def check_url(url: str) -> None:
    """Raises InputError for an invalid URL. The error does not quote the URL."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[\s\x00-\x1f]", url):
        raise InputError("the webhook must be one URL, like https://HOST/PATH, with no spaces")


@dataclass(frozen=True)
class DeliveryError:
    why: str
    is_temporary: bool = True


class Webhook:
    def __init__(self, url: str = "") -> None:
        self.url = url
        self.deliveries: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def load(self) -> bool:
        """Imports aiohttp in a thread, because decisions must not wait for a slow import."""
        try:
            await asyncio.to_thread(importlib.import_module, "aiohttp")
        except (ImportError, OSError):
            return False
        return True

    async def post(self, body: Json) -> DeliveryError | None:
        if not await self.load():
            return DeliveryError("aiohttp cannot be imported; is the installation gone?")
        import aiohttp

        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
        headers = {"User-Agent": f"paceline/{__version__}"}
        try:
            async with (
                self._slots,
                aiohttp.ClientSession(timeout=timeout, headers=headers) as session,
                # A redirect could lead to an address that the user has not chosen.
                session.post(self.url, json=body, allow_redirects=False) as response,
            ):
                code = response.status
        except TimeoutError:
            return DeliveryError(f"no answer in {_TIMEOUT_SECONDS} s")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Never the error's own text, which names the URL.
            cause = getattr(error, "os_error", None)
            is_plain = isinstance(cause, ConnectionError) and cause.errno
            return DeliveryError(os.strerror(is_plain) if is_plain else type(error).__name__)
        if 200 <= code < 300:
            return None
        return DeliveryError(f"status {code}", is_temporary=code >= 500 or code in (408, 429))
