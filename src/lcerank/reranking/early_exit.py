"""Adaptive reranking: low-scoring candidates exit after a few layers, and only the others run every layer."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lcerank.nn.backends.protocol import Backend
from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.encoder import Encoder
from lcerank.nn.exit_heads import ExitCascade, ExitStage, compute_exit_features, compute_exit_scores

Scores = NDArray[np.float32]
StageScores = tuple[NDArray[np.intp], Scores]  # Candidate indices, and their scores from one exit or the final head.


def run_cascade(
    backend: Backend, encoder: Encoder, stages: Sequence[ExitStage], pairs: Sequence[Pair]
) -> list[StageScores]:
    """Run one query's `pairs` through `stages`, and return the scores at each. The last entry has the full model's."""
    active_indices = np.arange(len(pairs))
    states: dict[int, Tensor] = {}
    start_layer = 0
    stage_scores: list[StageScores] = []
    for stage in (*(stage for stage in stages if stage.keep_count < len(pairs)), None):
        # An exit head reads only query tokens, so document tokens stop one layer earlier.
        stop = (encoder.config.layer_count if stage is None else stage.layer_count) - 1

        def score_batch(
            indices: list[int], start: int = start_layer, stop: int = stop, stage: ExitStage | None = stage
        ) -> Tensor:
            batch = PackedBatch([pairs[i] for i in indices], backend.device)
            x = torch.cat([states.pop(i) for i in indices]) if stage_scores else encoder.embed_tokens(batch)
            x = encoder.run_layers(x, batch, start, stop)
            if stage is None:
                return encoder.run_last_layer_and_head(x, batch)
            states.update(zip(indices, x.split(batch.lengths.tolist()), strict=True))
            features = compute_exit_features(encoder.run_layer_on_query_tokens(x, batch, stop), batch)
            return compute_exit_scores(stage.head, features)

        lengths = [len(pairs[i]) for i in active_indices.tolist()]
        batches = [active_indices[batch].tolist() for batch in backend.split_batches(lengths)]
        active_indices = np.concatenate(batches)
        scores = torch.cat(backend.map_batches(score_batch, batches)).cpu().numpy()
        stage_scores.append((active_indices, scores))
        if stage is not None:
            active_indices, start_layer = select_top_candidates(active_indices, scores, stage.keep_count), stop
    return stage_scores


def select_top_candidates(candidates: NDArray[np.intp], scores: Scores, keep_count: int) -> NDArray[np.intp]:
    return candidates[np.lexsort((candidates, -scores))[:keep_count]]


def merge_stage_scores(stage_scores: Sequence[StageScores], candidate_count: int) -> Scores:
    """Return each candidate's score: exact if it ran every layer, otherwise shifted below all later stages' scores."""
    merged = np.zeros(candidate_count, dtype=np.float32)
    is_assigned = np.zeros(candidate_count, dtype=bool)
    for candidates, scores in reversed(stage_scores):
        has_exited = ~is_assigned[candidates]
        if is_assigned.any() and has_exited.any():
            scores = scores - scores[has_exited].max() + merged[is_assigned].min() - 1
        merged[candidates[has_exited]] = scores[has_exited]
        is_assigned[candidates] = True
    return merged


def score_with_early_exit(backend: Backend, encoder: Encoder, exits: ExitCascade, pairs: Sequence[Pair]) -> Scores:
    """Score one query's `pairs` with `exits`. Sharding them by `exits.candidate_count` also bounds the memory use."""
    shard_count = -(-len(pairs) // exits.candidate_count)
    shards_by_stage: dict[int, list[StageScores]] = {}
    for shard in range(shard_count):
        stage_scores = run_cascade(backend, encoder, exits.stages, pairs[shard::shard_count])
        for reverse_index, (candidates, scores) in enumerate(reversed(stage_scores)):
            shards_by_stage.setdefault(reverse_index, []).append((candidates * shard_count + shard, scores))
    concatenated = [
        (np.concatenate([indices for indices, _ in shards]), np.concatenate([scores for _, scores in shards]))
        for shards in shards_by_stage.values()
    ]
    return merge_stage_scores(concatenated[::-1], len(pairs))
