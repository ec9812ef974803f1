"""Hashes of JSON values: one for names in stored outputs, and one for cache entries."""

import hashlib
import json

from lcerank.version import __version__

# Release 0.1.0 hashed its version number into stored names. Changing this prefix would orphan those files.
_CONTENT_HASH_PREFIX = "0.1.0"


def compute_content_hash(content: object) -> str:
    """Return 32 hex digits for `content`, JSON with optional NumPy scalars. The hash is stable across versions."""
    serialized = json.dumps([_CONTENT_HASH_PREFIX, content], sort_keys=True, default=float)
    return hashlib.sha256(serialized.encode()).hexdigest()[:32]


def compute_cache_key(inputs: object) -> str:
    """Return a hash of `inputs` and the package version, because another version may compute another result."""
    return compute_content_hash([__version__, inputs])
