"""A search pipeline: a first-stage retriever followed by a reranker."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lcerank.data import Corpus
from lcerank.errors import InputError
from lcerank.reranking.policy import UNRECORDED_FIRST_STAGE
from lcerank.reranking.reranker import Reranker
from lcerank.retrieval import Index, Retriever
from lcerank.retrieval.retriever import FunctionRetriever, SearchFunction, check_k
from lcerank.retrieval.saved import read_retriever_entry, read_saved_tag
from lcerank.retrieval.tags import get_retriever_tag, normalize_tag
from lcerank.storage.artifacts import MANIFEST, StrPath
from lcerank.text import sanitize_text
from lcerank.workflows.first_stage import open_index

MODEL_SETTING_NAMES = tuple(inspect.signature(Reranker.load).parameters)[1:]
_MAX_QUERY_CHARACTERS = 10_000


@dataclass(frozen=True)
class SearchResult:
    """A retrieved document. `score` determines the rank. `probability` is None if the reranker did not score it."""

    id: str
    rank: int
    score: float
    probability: float | None
    first_stage_rank: int
    first_stage_score: float
    fields: dict[str, str]

    @property
    def text(self) -> str:
        return self.fields["text"]


class Candidates(NamedTuple):
    """One query's results from the first stage, best first."""

    ids: list[str]
    documents: list[dict[str, str]]
    scores: np.ndarray
    depth: int  # The number of documents to rerank.

    @property
    def documents_to_score(self) -> list[dict[str, str]]:
        return self.documents[: self.depth]


class Pipeline:
    """Retrieves and reranks. Thread-safe.

    The model's depth and blend apply only if `retriever` is the first stage that they were fitted for. `first_stage`
    overrides the retriever's tag, for the same first stage under another name.
    """

    def __init__(
        self,
        reranker: Reranker,
        retriever: Retriever | SearchFunction,
        corpus: Corpus,
        *,
        depth: int | None = None,
        blend: float | None = None,
        first_stage: str | None = None,
    ) -> None:
        self.reranker = reranker
        self.retriever: Retriever = retriever if hasattr(retriever, "search") else FunctionRetriever(retriever)
        self.first_stage_name: str = getattr(self.retriever, "name", type(retriever).__name__)
        self.corpus = corpus
        policy = reranker.policy
        if policy.first_stage == UNRECORDED_FIRST_STAGE:
            policy = policy.replace(first_stage=_find_fitted_tag(reranker) or normalize_tag(UNRECORDED_FIRST_STAGE))
        self.policy = policy.resolve_overrides(
            first_stage or get_retriever_tag(self.retriever) or "unidentified", depth, blend
        )

    @classmethod
    def load(
        cls,
        model: str | Path | Sequence[str | Path],
        index: StrPath | None = None,
        *,
        retriever: str | Retriever | SearchFunction | None = None,
        depth: int | None = None,
        blend: float | None = None,
        first_stage: str | None = None,
        **settings: Any,
    ) -> Pipeline:
        """Load a pipeline from `model`, which is an output directory of `fit`, or from a `model` and an `index`.

        `retriever` is a built-in name, a `Retriever` or a function; the default is the one saved in the index.
        `settings` are passed to `Reranker.load` or to the built-in retriever.
        """
        if is_fit_output(model):
            output_directory = Path(str(model)).expanduser()
            model, index = output_directory / "model", index or output_directory / "index"
        if index is None:
            raise InputError(f"{model} is not the output of fit. Check the path or, for a model, also pass --index.")
        model_settings = {name: settings.pop(name) for name in MODEL_SETTING_NAMES if name in settings}
        if retriever is None or isinstance(retriever, str):
            runtime_settings = {name: model_settings.get(name) for name in ("device", "threads")}
            index_retriever, corpus = open_index(index, retriever, **runtime_settings, **settings)
            manifest_entry = read_retriever_entry(index) or {"name": "bm25", "stands_for": None}
            replaced_name = manifest_entry["stands_for"]
            display_name = retriever or manifest_entry["name"] + f" (in place of {replaced_name})" * bool(replaced_name)
            retriever = index_retriever
        elif settings:
            raise InputError(f"A custom retriever does not accept {' or '.join(settings)}: remove the setting.")
        else:
            corpus, display_name = Index.load(index).corpus, None
        reranker = Reranker.load(model, **model_settings)
        stored_policy = reranker.policy
        if stored_policy.first_stage == UNRECORDED_FIRST_STAGE:
            reranker.policy = stored_policy.replace(first_stage=_find_fitted_tag(reranker) or read_saved_tag(index))
        pipeline = cls(reranker, retriever, corpus, depth=depth, blend=blend, first_stage=first_stage)
        reranker.policy = stored_policy
        pipeline.first_stage_name = display_name or pipeline.first_stage_name
        return pipeline

    def __str__(self) -> str:
        if self.policy.blend == 1:
            return f"The order is that of {self.first_stage_name}: at blend 1, {self.reranker.name} is not used."
        blend = f", with blend {self.policy.blend:g}" if self.policy.blend else ""
        return f"{self.reranker.name} reorders the top {self.policy.depth:,} of {self.first_stage_name}{blend}."

    def search(self, query: str, k: int = 10) -> list[SearchResult]:
        """Return the top `k` documents for `query`. Those below the reranking depth keep their first-stage order."""
        candidates = self.retrieve_candidates(query, k)
        logits = self.reranker.score((query, document) for document in candidates.documents_to_score)
        return self.rank_candidates(candidates, logits)[:k]

    def retrieve_candidates(self, query: str, k: int) -> Candidates:
        """Run the first stage of `search` for `query`, for a caller that scores the pairs itself."""
        if not isinstance(query, str):
            raise InputError(f"`query` must be a single string; got {type(query).__name__}.")
        if len(query) > _MAX_QUERY_CHARACTERS:
            raise InputError(f"`query` must have at most {_MAX_QUERY_CHARACTERS:,} characters; got {len(query):,}.")
        check_k(k)
        candidate_count = max(k, self.policy.depth)
        queries = {"query": sanitize_text(query)}
        run = (
            self.retriever.search(queries, candidate_count).select(queries).take_top(candidate_count).bind(self.corpus)
        )
        documents = list(self.corpus.iter_records(run.docs))
        ids = [document.pop("id") for document in documents]
        return Candidates(ids, documents, run.scores, 0 if self.policy.blend == 1 else self.policy.depth)

    def rank_candidates(self, candidates: Candidates, logits: ArrayLike) -> list[SearchResult]:
        """Return all `candidates` in rank order. `logits` are the reranker's for `candidates.documents_to_score`."""
        ids, documents, retriever_scores, depth = candidates
        scores = self.policy.compute_final_scores(logits, retriever_scores) if depth else retriever_scores
        probabilities = dict(enumerate(self.reranker.probabilities(logits).tolist()))
        return [
            SearchResult(
                ids[i], rank, float(scores[i]), probabilities.get(i), i + 1, float(retriever_scores[i]), documents[i]
            )
            for rank, i in enumerate(np.argsort(-scores, kind="stable").tolist(), 1)
        ]


def describe_rerank_routes(reranker: Reranker) -> str:
    """Describe how the rerank routes rank with `reranker`. Their requests have no first-stage scores to blend."""
    description = f"The rerank routes order every document by {reranker.name} alone, with no depth or blend."
    if reranker.policy.first_stage is None:
        return description
    return f'{description} That can be worse than the first stage: see "model alone" in the model card.'


def _find_fitted_tag(reranker: Reranker) -> str | None:
    """Return the first stage's tag from the index that `fit` saved next to the model, if that index exists."""
    index_directory = Path(reranker.members[0].name).expanduser().resolve().parent / "index"
    return read_saved_tag(index_directory) if (index_directory / MANIFEST).exists() else None


def is_fit_output(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model, "model", "config.json").expanduser().is_file()
