"""Tags that identify a first stage in a run and in a model's policy.

Models store tags, so their values never change between releases and never contain a user's names or paths.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

_GENERATED_TAG_PATTERN = re.compile(r"bm25|[a-z0-9]+-[0-9a-f]{8}")
_DEFAULT_BM25_IDENTITY = ["bm25", {"k1": 0.9, "b": 0.4}, "english"]
_SPEED_SETTINGS = ("dense_precision", "dense_search")  # They approximate the same ranking.


def compute_retriever_tag(kind: str, settings: Mapping[str, Any], language: str) -> str:
    """Return the tag of a built-in retriever. It does not depend on the corpus, so it survives reindexing."""
    identity = [kind, {name: value for name, value in settings.items() if name not in _SPEED_SETTINGS}, language]
    return kind if identity == _DEFAULT_BM25_IDENTITY else f"{kind}-{_hash_identity(identity)}"


def normalize_tag(name: str) -> str:
    """Return `name` if this module generated it, or else the tag of the user's retriever or run with that name."""
    return name if _GENERATED_TAG_PATTERN.fullmatch(name) else f"custom-{_hash_identity(name)}"


def get_retriever_tag(retriever: object) -> str | None:
    """Return `retriever.tag`, or else a tag derived from its name. Anonymous functions and untagged runs have none."""
    if hasattr(retriever, "tag"):
        return None if retriever.tag is None else normalize_tag(str(retriever.tag))
    name = str(getattr(retriever, "name", type(retriever).__name__))
    return None if name in ("<lambda>", "partial") else f"custom-{_hash_identity(name)}"


def _hash_identity(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
