"""Trains early-exit heads, and simulates the cost and quality of an exit schedule."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from lcerank.nn.backends.transfer import copy_to_device
from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.exit_heads import compute_exit_features, compute_exit_scores
from lcerank.nn.model_config import ModelConfig, Weights
from lcerank.reranking.early_exit import Scores, merge_stage_scores, select_top_candidates
from lcerank.reranking.scorer import Scorer
from lcerank.training.losses import compute_lce_loss

type ExitSchedule = tuple[tuple[int, int], ...]  # For each exit: its layer, and the number of candidates that continue.

_HIDDEN_SIZE, _STEP_COUNT, _GROUPS_PER_STEP, _LEARNING_RATE, _WEIGHT_DECAY = 64, 600, 64, 2e-3, 4.0
_QUERY_LAYER_COST = 0.3  # Of running only the query tokens through a layer, relative to running all tokens.
_KEEP_COUNTS = 70, 60, 50, 40, 30, 25, 20, 15, 10


def select_exit_layers(config: ModelConfig) -> list[int]:
    """Return up to six evenly spaced layers. An exit that skips only the last layer saves too little."""
    return sorted({round(layer) for layer in np.linspace(1, config.layer_count - 1, 6)})


def extract_exit_features(scorer: Scorer, pairs: Sequence[Pair], layers: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the exit features of `pairs`, of shape [pairs, layers, hidden size], and the full model's logits."""
    encoder, backend = scorer.encoder, scorer.backend

    def run_batch(indices: list[int]) -> tuple[Tensor, Tensor]:
        batch = PackedBatch([pairs[index] for index in indices], backend.device)
        hidden_states, features = encoder.embed_tokens(batch), []
        for start, stop in itertools.pairwise([0, *layers, encoder.config.layer_count - 1]):
            hidden_states = encoder.run_layers(hidden_states, batch, start, stop)
            features.append(compute_exit_features(hidden_states.index_select(0, batch.query_token_indices), batch))
        return torch.stack(features, dim=1)[:, :-1], encoder.run_last_layer_and_head(hidden_states, batch)

    batches = backend.split_batches([len(pair) for pair in pairs])
    order = copy_to_device(np.concatenate(batches).argsort(), backend.device)
    features, logits = zip(*backend.map_batches(run_batch, batches), strict=True)
    return torch.cat(features)[order], torch.cat(logits)[order]


def train_exit_head(features: Tensor, final_logits: Tensor, group_sizes: list[int], seed: int) -> Weights:
    """Fit one exit head to frozen `features` by the LCE loss plus distillation among each group's negatives.

    The positive alone does not teach which negatives rank highly, so the softmax of `final_logits` over the negatives
    is a second target.
    """
    generator, feature_size = torch.Generator().manual_seed(seed), features.shape[1]
    parameters = {
        "weight": torch.randn(_HIDDEN_SIZE, feature_size, generator=generator, dtype=features.dtype)
        / (3 * feature_size) ** 0.5,
        "bias": features.new_zeros(_HIDDEN_SIZE),
        "out": features.new_zeros(_HIDDEN_SIZE),
    }
    # "mean" and "spread" (the standard deviation) standardize the features.
    head = parameters | {"mean": features.mean(0), "spread": features.std(0) + 1e-3}
    trainable_weights = [weight.requires_grad_() for weight in parameters.values()]
    optimizer = torch.optim.AdamW(trainable_weights, weight_decay=_WEIGHT_DECAY, fused=True)
    group_rows = torch.arange(len(features)).split(group_sizes)

    def pad_negatives(logits: Tensor, sizes: list[int]) -> Tensor:
        return pad_sequence(list(logits.split(sizes)), batch_first=True, padding_value=-1e4)[:, 1:]

    for step in range(_STEP_COUNT):
        indices = torch.randint(len(group_sizes), (_GROUPS_PER_STEP,), generator=generator).tolist()
        rows, sizes = torch.cat([group_rows[index] for index in indices]), [group_sizes[index] for index in indices]
        logits, targets = compute_exit_scores(head, features[rows]), pad_negatives(final_logits[rows], sizes).softmax(1)
        distillation_loss = functional.cross_entropy(pad_negatives(logits, sizes), targets, reduction="sum")
        ((compute_lce_loss(logits, sizes) + distillation_loss) / _GROUPS_PER_STEP).backward()
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / _STEP_COUNT)
        optimizer.step()
        optimizer.zero_grad()
    return {name: weight.detach() for name, weight in head.items()}


@dataclass(frozen=True)
class CandidateScores:
    """The scores of one query's candidates from each exit head, by layer, and from the full model."""

    by_layer: dict[int, Scores]
    final: Scores

    def simulate_exits(self, schedule: ExitSchedule) -> tuple[Scores, NDArray[np.intp]]:
        """Return the scores of adaptive reranking with `schedule`, and the candidates that reach the last layer."""
        remaining, stages = np.arange(len(self.final)), []
        for layer, keep_count in schedule:
            stages.append((remaining, self.by_layer[layer][remaining]))
            remaining = select_top_candidates(*stages[-1], keep_count)
        return merge_stage_scores([*stages, (remaining, self.final[remaining])], len(self.final)), remaining

    def estimate_ndcg_loss(self, schedule: ExitSchedule) -> tuple[float, float]:
        """Return the expected nDCG@10 loss of `schedule`, and the fraction of the full model's top 10 that it drops.

        The softmax of an LCE-trained model is each candidate's probability of being the relevant one. Weighting the
        dropped candidates by it has far lower variance than using the labels of a hundred queries.
        """
        top_indices = np.argsort(-self.final, kind="stable")[:10]
        is_dropped = ~np.isin(top_indices, self.simulate_exits(schedule)[1])
        odds = np.exp(self.final - self.final.max())
        discounted_gains = odds[top_indices] / odds.sum() / np.log2(np.arange(len(top_indices)) + 2)
        return float(discounted_gains[is_dropped].sum()), float(is_dropped.mean())


def compute_relative_cost(schedule: ExitSchedule, config: ModelConfig, candidate_count: int) -> float:
    """Return the computation of `schedule` as a fraction of scoring all candidates with the full model."""
    layer_ranges = itertools.pairwise([0, *(layer - 1 for layer, _ in schedule), config.layer_count - 1])
    active_counts = [candidate_count, *(keep_count for _, keep_count in schedule)]
    cost = sum((stop - start) * count for (start, stop), count in zip(layer_ranges, active_counts, strict=True))
    return (cost + _QUERY_LAYER_COST * sum(active_counts[:-1])) / ((config.layer_count - 1) * candidate_count)


def enumerate_exit_schedules(layers: Sequence[int], candidate_count: int) -> Iterator[ExitSchedule]:
    """Yield every schedule of one or two exits."""
    valid_counts = [count for count in _KEEP_COUNTS if count < candidate_count]
    for exit_count in 1, 2:
        for exit_layers in itertools.combinations(layers, exit_count):
            for keep_counts in itertools.combinations(valid_counts, exit_count):
                yield tuple(zip(exit_layers, keep_counts, strict=True))
