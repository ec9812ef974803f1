"""Scoring and reordering with a cross-encoder, or with an ensemble of them."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lcerank import distributed, progress
from lcerank.data import Corpus, Queries, Run
from lcerank.data.ragged import batch_segments
from lcerank.errors import InputError, ModelError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import Checkpoint, load_checkpoint
from lcerank.nn.documents import check_selected_fields, parse_document
from lcerank.nn.hub import get_public_name
from lcerank.reranking.calibration import Calibration
from lcerank.reranking.early_exit import Scores
from lcerank.reranking.ensemble import measure_score_distribution
from lcerank.reranking.policy import Policy
from lcerank.reranking.scorer import Scorer, TextPairs
from lcerank.storage.artifacts import StrPath
from lcerank.storage.hashing import compute_content_hash
from lcerank.storage.staging import translate_disk_full_error

Document = str | Mapping[str, Any]

PAIRS_PER_BLOCK = 8192  # Per process. The maximum number of scores that an interruption of `rerank` loses.


class Hit(NamedTuple):
    index: int  # type: ignore[assignment]  # The document's index in the call. It shadows tuple.index.
    score: float


class Reranker:
    """A cross-encoder or an ensemble, ready to score. Safe to call from many threads."""

    _reload: Callable[[], Reranker]

    def __init__(self, *members: Scorer) -> None:
        self.members = members
        self.policy = Policy()
        self._score_distributions = (
            [measure_score_distribution(member) for member in members] if len(members) > 1 else [(0.0, 1.0)]
        )
        self._early_exit_scorer = members[0] if len(members) == 1 and members[0].exits else None

    @classmethod
    def load(
        cls,
        model: str | Path | Sequence[str | Path],
        *,
        precision: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        max_length: int | None = None,
        windows: str | None = None,
    ) -> Reranker:
        """Load `model`: a directory or a Hugging Face name, or a list of them for an ensemble.

        `max_length` and `windows` default to what each model was trained with.
        """
        members, policies = [], []
        for model_name in [model] if isinstance(model, str | Path) else model:
            checkpoint = load_checkpoint(model_name).with_input_format(max_length=max_length, windows=windows)
            policies.append(_read_policy(checkpoint))
            members.append(Scorer(checkpoint, select_backend(checkpoint.config, device, precision, threads)))
        if not members:
            raise InputError("`model` is an empty list. Pass at least one model.")
        reranker = cls(*members)
        if len(members) == 1:  # A policy that was fitted for one model does not apply to an ensemble.
            reranker.policy = policies[0]
        reranker._reload = partial(
            cls.load, model, precision=precision, device=device, threads=threads, max_length=max_length, windows=windows
        )
        return reranker

    def __reduce__(self) -> tuple[Callable[[], Reranker], tuple[()], dict[str, Policy]]:
        """Unpickling reloads the model, because the weights in memory are packed for this processor."""
        return self._reload, (), {"policy": self.policy}

    @cached_property
    def name(self) -> str:
        return " + ".join(get_public_name(member.name) for member in self.members)

    @property
    def precision(self) -> str:
        return " + ".join(dict.fromkeys(member.backend.precision for member in self.members))

    @property
    def device(self) -> str:
        return str(self.members[0].backend.device)

    @property
    def calibrated(self) -> bool:
        return self.policy.calibration is not None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that a logit depends on, as it was loaded."""
        members = [[member.metadata.format_fingerprint(), member.weights_hash] for member in self.members]
        return compute_content_hash([members, self.precision])

    def __repr__(self) -> str:
        return f"Reranker({self.name!r}, precision={self.precision!r}, device={self.device!r})"

    def forget(self) -> None:
        """Clear the cache of tokenised texts."""
        for member in self.members:
            member.pair_tokenizer.clear_cache()

    def parse_documents(
        self, documents: Iterable[Any], fields: Sequence[str] | None = None
    ) -> tuple[list[Document], list[str]]:
        """Return each document's model input, and the names of its unused fields that contain text.

        `fields` names the fields to read, in order, instead of those that the model was trained with.
        Raises `InputError` for a document whose main text might be in an unread field.
        """
        if isinstance(documents, str | bytes | Mapping):
            raise InputError("documents must be a list. Wrap a single document in a list.")
        if hasattr(documents, "columns"):  # Iterating over a table yields its columns.
            raise InputError("documents is a table. Pass its rows, as from DataFrame.to_dict('records').")
        documents, fields = list(documents), list(dict.fromkeys([fields] if isinstance(fields, str) else fields or ()))
        model_fields = list(dict.fromkeys(field for member in self.members for field in member.input_format.fields))
        contents: list[Document] = []
        unread_fields: dict[str, None] = {}
        for index, document in enumerate(documents):
            try:
                content, unread = parse_document(document, model_fields, fields)
            except InputError as error:
                raise InputError(f"documents[{index}]: {error}") from None
            contents.append(content)
            unread_fields.update(dict.fromkeys(unread))
        if fields:
            check_selected_fields(documents, fields)
        return contents, list(unread_fields)

    def compute_truncation_mask(self, query: str, documents: Iterable[Document]) -> list[bool]:
        """Return, for each document, whether it or `query` would be truncated."""
        pairs = [(query, document) for document in self.parse_documents(documents)[0]]
        masks = [
            member.pair_tokenizer.compute_truncation_mask(_join_fields(member, pairs), 1) for member in self.members
        ]
        return [any(member_flags) for member_flags in zip(*masks, strict=True)]

    def score(self, pairs: Iterable[tuple[str, Document]], *, fields: Sequence[str] | None = None) -> Scores:
        """Return the raw logit of each (query, document), in input order. `fields` is as in `parse_documents`."""
        pairs = list(pairs)
        for pair in pairs:
            if isinstance(pair, str | bytes | Mapping | set) or not isinstance(pair, Sized) or len(pair) != 2:
                raise InputError(f"`pairs` must be a list of (query, document) pairs; got the item {pair!r:.60}.")
        documents = self._parse_with_warning([document for _, document in pairs], fields)
        return self._score_parsed_pairs(
            [(query, document) for (query, _), document in zip(pairs, documents, strict=True)]
        )

    def _parse_with_warning(self, documents: Iterable[Any], fields: Sequence[str] | None) -> list[Document]:
        contents, unread_fields = self.parse_documents(documents, fields)
        if unread_fields:
            message = f"{self.name} does not read the fields {unread_fields[:10]}. Select fields with fields=[...]."
            warnings.warn(message, stacklevel=3)
        return contents

    def _score_parsed_pairs(self, pairs: list[tuple[str, Document]]) -> Scores:
        return self._score_ensemble(
            len(pairs), lambda member, chunk: _join_fields(member, pairs[chunk]), lambda _: None
        )

    def probabilities(self, logits: ArrayLike) -> np.ndarray:
        """Return the relevance probability for each of `logits`: calibrated by `fit`, or else the sigmoid."""
        return (self.policy.calibration or Calibration())(logits)

    def rank(
        self,
        query: str,
        documents: Iterable[Document],
        top_k: int | None = None,
        first_stage_scores: ArrayLike | None = None,
        *,
        first_stage: str | None = None,
        adaptive: bool = False,
        fields: Sequence[str] | None = None,
    ) -> list[Hit]:
        """Return the `top_k` hits by descending score, ties in input order. A document is a text or its fields.

        The policy's depth and blend apply if `first_stage_scores` is passed, unless `first_stage` is a tag other than
        that of the first stage that they were fitted for. Otherwise the model alone scores every document.
        With `adaptive`, candidates that exit early are ranked below those that get an exact score.
        `fields` is as in `parse_documents`.
        """
        if top_k is not None and top_k < 0:
            raise InputError(f"`top_k` must be at least 0, or None for all documents; got {top_k}.")
        pairs = [(query, document) for document in self._parse_with_warning(documents, fields)]
        if first_stage_scores is not None and not self.policy.check_first_stage(first_stage):
            first_stage_scores = None
        if first_stage_scores is not None:
            pairs = [pairs[index] for index in self.policy.select_candidates(first_stage_scores, len(pairs))]
        member = self._early_exit_scorer if adaptive else None
        scores: np.ndarray = (
            member.score_adaptively(_join_fields(member, pairs)) if member else self._score_parsed_pairs(pairs)
        )
        if first_stage_scores is not None:
            scores = self.policy.compute_final_scores(scores, first_stage_scores)
        return [Hit(int(index), float(scores[index])) for index in np.argsort(-scores, kind="stable")[:top_k]]

    def rerank(
        self,
        run: Run,
        corpus: Corpus,
        queries: Queries,
        *,
        depth: int | None = None,
        blend: float | None = None,
        first_stage: str | None = None,
        adaptive: bool = False,
        work: StrPath | None = None,
    ) -> Run:
        """Return `run` with each query's top `depth` reordered. The rest stays below, in its original order.

        `depth` and `blend` default to the policy's unless `first_stage`, or else `run.tag`, names another first stage.
        Scores are saved in the directory `work`, if set, and a call with the same model and inputs resumes there.
        """
        policy = self.policy.resolve_overrides(first_stage or run.tag, depth, blend)
        run = run.bind(corpus)
        if policy.blend == 1:
            return run
        logits = self.logits(run.take_top(policy.depth), corpus, queries, adaptive=adaptive, work=work)
        return policy.reorder_run(run, logits)

    def logits(
        self, run: Run, corpus: Corpus, queries: Queries, *, adaptive: bool = False, work: StrPath | None = None
    ) -> Scores:
        """Return the logit of each result in `run`, in its order. Under torchrun, queries are sharded by process."""
        run, texts = run.bind(corpus), _require_query_texts(run, queries)
        if adaptive and not self._early_exit_scorer:
            progress.log_message(f"{self.name} has no applicable early-exit heads, so every candidate runs all layers.")
        cache_key = work and compute_content_hash(
            [self.fingerprint, corpus.fingerprint, run.fingerprint, texts, adaptive]
        )
        process_count, scores = distributed.get_world_size(), np.empty(len(run.docs), dtype=np.float32)
        with progress.show_progress_bar("Reranking", len(scores) * len(self.members), "pairs") as report_progress:

            def report_shard_progress(pair_count: int) -> None:
                report_progress(pair_count * process_count)

            def score_shard(block: slice, chunk: slice) -> Scores:
                offsets = run.offsets[block.start + chunk.start : block.start + chunk.stop + 1]
                rows = run.docs[offsets[0] : offsets[-1]]
                return self._score_candidate_lists(
                    texts[block][chunk], offsets - offsets[0], rows, corpus, adaptive, report_shard_progress
                )

            for block in batch_segments(run.offsets, PAIRS_PER_BLOCK * process_count):
                block_scores = scores[run.offsets[block.start] : run.offsets[block.stop]]
                path = Path(work, f"scores-{cache_key}", f"{block.start}-{block.stop}") if work else None
                if path and path.exists() and path.stat().st_size == block_scores.nbytes:
                    block_scores[:] = np.frombuffer(path.read_bytes(), np.float32)
                    report_progress(len(block_scores) * len(self.members))
                    continue
                block_scores[:] = distributed.sharded(block.stop - block.start, partial(score_shard, block))
                if path:
                    with translate_disk_full_error(work):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(block_scores.tobytes())
        return scores

    def _score_candidate_lists(
        self,
        queries: list[str],
        offsets: np.ndarray,
        rows: np.ndarray,
        corpus: Corpus,
        adaptive: bool,
        report_progress: Callable[[int], None],
    ) -> Scores:
        query_texts = np.array(queries, dtype=object).repeat(np.diff(offsets))

        def read_pairs(member: Scorer, chunk: slice) -> TextPairs:
            return list(zip(query_texts[chunk], member.pair_tokenizer.read_documents(corpus, rows[chunk]), strict=True))

        if not (adaptive and (scorer := self._early_exit_scorer)):
            return self._score_ensemble(len(rows), read_pairs, report_progress)
        scores = np.empty(len(rows), dtype=np.float32)
        for start, stop in itertools.pairwise(offsets):
            scores[start:stop] = scorer.score_adaptively(read_pairs(scorer, slice(start, stop)))
            report_progress(int(stop - start))
        return scores

    def _score_ensemble(
        self, pair_count: int, read_pairs: Callable[[Scorer, slice], TextPairs], report_progress: Callable[[int], None]
    ) -> Scores:
        scores = np.zeros(pair_count, dtype=np.float32)
        for member, (mean, deviation) in zip(self.members, self._score_distributions, strict=True):
            member_scores = member.score_in_chunks(pair_count, partial(read_pairs, member), report_progress)
            scores += (member_scores - mean) / (deviation * len(self.members))
        return scores


def _read_policy(checkpoint: Checkpoint) -> Policy:
    try:
        policy = Policy.from_json(checkpoint.manifest.get("policy") or {})
    except TypeError, ValueError, AttributeError, KeyError:
        raise ModelError(f"{checkpoint.name} has a corrupt policy in its manifest. Copy the model again.") from None
    if not policy.advised:
        warnings.warn(
            f"{checkpoint.name} is not advised: on its dev queries it did not improve on the first stage. With that "
            "stage's scores it keeps their order, unless you set a blend below 1.",
            stacklevel=3,
        )
    return policy


def _require_query_texts(run: Run, queries: Queries) -> list[str]:
    if missing := [query for query in run.query_ids if query not in queries]:
        raise InputError(
            f"{len(missing):,} of the run's {len(run.query_ids):,} queries have no text, for example "
            f"{missing[0]!r}. Pass the queries that the run was retrieved for."
        )
    return [queries[query] for query in run.query_ids]


def _join_fields(member: Scorer, pairs: Iterable[tuple[str, Document]]) -> TextPairs:
    return [
        (query, member.pair_tokenizer.join_fields(text) if isinstance(text, Mapping) else text) for query, text in pairs
    ]
