"""Content hashes and cache keys. Both are stored, so their output must not change."""

import hashlib
import json


def compute_sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def hash_values(*parts: object) -> str:
    """A short, stable hash of JSON values."""
    return compute_sha256(json.dumps(parts, sort_keys=True).encode())[:24]
