"""Encrypts and authenticates what the ranks put in their stores, which accept any connection.

The values include the script's variables and a batch of its data, and the reader unpickles them.
The standard library has no cipher, so the key stream comes from SHAKE, and an HMAC follows.
"""

from __future__ import annotations

import hashlib
import hmac
import os
import pickle
from typing import Any

_NONCE_BYTES, _TAG_BYTES = 16, 32

# Every rank takes the key of the round's rank 0. A joiner gets that key from the controller.
key = os.urandom(32).hex()


def dumps(value: object) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return signed(nonce + _with_key_stream(pickle.dumps(value), nonce))


def loads(data: bytes) -> Any:
    sealed = verified(data)
    return pickle.loads(_with_key_stream(sealed[_NONCE_BYTES:], sealed[:_NONCE_BYTES]))


def signed(data: bytes) -> bytes:
    """Only authenticates. That is much quicker, for what is sent in every step."""
    return _tag(data) + data


def verified(data: bytes) -> bytes:
    if not hmac.compare_digest(data[:_TAG_BYTES], _tag(data[_TAG_BYTES:])):
        raise RuntimeError("a rank's store has a value that no rank of this round has written")
    return data[_TAG_BYTES:]


def _tag(data: bytes) -> bytes:
    return hmac.digest(b"tag" + key.encode(), data, "sha256")


def _with_key_stream(data: bytes, nonce: bytes) -> bytes:
    stream = hashlib.shake_128(b"stream" + key.encode() + nonce).digest(len(data))
    mixed = int.from_bytes(data, "little") ^ int.from_bytes(stream, "little")
    return mixed.to_bytes(len(data), "little")
