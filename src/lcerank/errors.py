"""Errors that a user can act on. The command line prints their message and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class LcerankError(Exception):
    """Base class. The message names the problem, its location and the remedy."""


class InputError(LcerankError, ValueError):
    """A file, an argument or a setting cannot be used."""


class ModelError(LcerankError):
    """A model cannot be loaded, or produces invalid scores."""


class DivergedError(ModelError):
    """Training diverged before any usable checkpoint."""


class MissingExtraError(LcerankError, ImportError):
    """A feature needs a package that is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import inside the block to a `MissingExtraError` that names `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(f"{error.name} is missing. In lcerank's clone: pip install '.[{extra}]'") from None
