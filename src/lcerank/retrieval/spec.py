"""The interface between the registry and a built-in retriever."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from lcerank.config.runtime import DEFAULT_RUNTIME, RuntimeConfig
from lcerank.config.settings import Config

if TYPE_CHECKING:
    from lcerank.data import Qrels, Queries, Run
    from lcerank.retrieval.inverted_index import InvertedIndex


class IndexRetriever(Protocol):
    """A retriever whose results are rows of `index.corpus`."""

    index: InvertedIndex
    settings: dict[str, Any]  # The effective values, including tuned ones. A saved index stores them as JSON.
    tag: str  # From `compute_retriever_tag`.

    @property
    def fingerprint(self) -> str:
        """A hash of every input that the results depend on. It is the cache key of runs."""
        ...

    def search(self, queries: Queries, k: int = 100) -> Run: ...


class TrainingLabels(NamedTuple):
    queries: Queries
    qrels: Qrels


class SavedIndex(NamedTuple):
    """An index directory and its verified manifest."""

    directory: Path
    manifest: dict[str, Any]

    @property
    def retriever_settings(self) -> dict[str, Any]:
        return self.manifest["retriever"]["settings"]


@dataclass(frozen=True)
class BuildContext:
    """Inputs that are common to all retrievers. A retriever may reuse files from `saved_index`."""

    runtime: RuntimeConfig = DEFAULT_RUNTIME
    seed: int = 0
    labels: TrainingLabels | None = None
    saved_index: SavedIndex | None = None
    training_seconds: float | None = None  # The time limit for training a bi-encoder.


@dataclass(frozen=True)
class RetrieverSpec[C: Config, R: IndexRetriever]:
    """How to configure, build, save and load the retriever called `name`.

    Each field of `config_type` becomes a keyword and a flag. `--help` imports every spec, so a spec's module imports
    NumPy, Numba and torch only inside functions.
    """

    name: str
    config_type: type[C]
    build: Callable[[InvertedIndex, C, BuildContext], R]
    # Writes the retriever's own files into an index directory, and returns entries for its manifest.
    save: Callable[[R, Path], dict[str, Any]] = lambda retriever, directory: {}
    # Restores a saved retriever. Without it, `build` is called with the saved settings.
    load: Callable[[InvertedIndex, C, SavedIndex, RuntimeConfig], R] | None = None
    # The keys of `settings` that are tuned on training labels.
    learned_settings: tuple[str, ...] = ()
    # Overriding one of these discards all saved settings and builds the retriever again.
    rebuild_settings: tuple[str, ...] = ()
    # The `kind` argument of `compute_retriever_tag`, if it differs from `name`.
    tag_kind: str | None = None
    # Whether the retriever overfits its labels. If so, each training query is retrieved by the fold that held it out.
    requires_cross_fitting: bool = False

    @property
    def learns_from_labels(self) -> bool:
        return bool(self.learned_settings)
