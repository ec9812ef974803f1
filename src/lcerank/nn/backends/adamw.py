"""The AdamW hyperparameters and the flat parameter layout that all optimizers share."""

from torch import Tensor

from lcerank.nn.model_config import Weights

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
MAX_GRADIENT_NORM = 1.0
WORD_EMBEDDINGS = "words.weight"
BLOCK_SIZE = 64  # In a flat buffer, each weight starts at a multiple of this many elements.


def has_weight_decay(weight: Tensor) -> bool:
    return weight.dim() > 1  # As in transformers, biases and norms have none.


def count_blocks(weights: Weights) -> list[int]:
    return [-(-weight.numel() // BLOCK_SIZE) for weight in weights.values()]


def split_buffer(buffer: Tensor, weights: Weights) -> Weights:
    """Return views of the flat `buffer` with the names and sizes of `weights`."""
    chunks = zip(weights.items(), buffer.split([count * BLOCK_SIZE for count in count_blocks(weights)]), strict=True)
    return {name: chunk[: weight.numel()].view(weight.shape) for (name, weight), chunk in chunks}


def create_replica(weights: Weights, gradient_buffer: Tensor) -> Weights:
    """Return leaf tensors that share memory with `weights`, and whose gradients are views of `gradient_buffer`."""
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    for name, gradient in split_buffer(gradient_buffer, weights).items():
        leaves[name].grad = gradient
    return leaves


def group_weight_names(weights: Weights, weight_decay: float, word_rate: float) -> dict[tuple[float, float], list[str]]:
    """Group the names by weight decay and learning-rate multiplier. Stored states number the weights in this order."""
    groups: dict[tuple[float, float], list[str]] = {}
    for name, weight in weights.items():
        key = weight_decay * has_weight_decay(weight), word_rate if name == WORD_EMBEDDINGS else 1
        groups.setdefault(key, []).append(name)
    return groups
