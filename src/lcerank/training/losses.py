"""Ranking losses. `logits` holds consecutive groups of `group_sizes`, and index 0 of each group is its positive."""

import math

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


def compute_lce_loss(logits: Tensor, group_sizes: list[int]) -> Tensor:
    """Return the negative log softmax of the positive within its group, summed over groups."""
    # Short groups are padded with -inf, which has zero softmax probability.
    grouped_logits = pad_sequence(list(logits.split(group_sizes)), batch_first=True, padding_value=-math.inf)
    return -grouped_logits.log_softmax(dim=1)[:, 0].sum()


def compute_pointwise_loss(logits: Tensor, group_sizes: list[int]) -> Tensor:
    """Return the binary cross-entropy, `softplus(logit) - label * logit`, summed over pairs."""
    positive_logits = torch.stack([group[0] for group in logits.split(group_sizes)])
    return functional.softplus(logits).sum() - positive_logits.sum()


def compute_lce_distillation_loss(logits: Tensor, teacher_logits: Tensor, group_sizes: list[int]) -> Tensor:
    """Return KL(teacher softmax || student softmax) within each group, summed over groups."""
    student_log_probabilities, teacher_log_probabilities = (
        torch.cat([group.log_softmax(0) for group in values.split(group_sizes)]) for values in (logits, teacher_logits)
    )
    return functional.kl_div(student_log_probabilities, teacher_log_probabilities, reduction="sum", log_target=True)


def compute_pointwise_distillation_loss(logits: Tensor, teacher_logits: Tensor, group_sizes: list[int]) -> Tensor:
    """Return the binary cross-entropy against the teacher's probabilities, summed over pairs."""
    return functional.binary_cross_entropy_with_logits(logits, teacher_logits.sigmoid(), reduction="sum")
