"""Reduction of a classifier's labels to one relevance logit."""

import re
from typing import Any

from lcerank.nn.model_config import Weights

# The config.json entries of a saved model. Without `activation_fn`, CrossEncoder applies a sigmoid to the scores.
SINGLE_LOGIT_CONFIG = {
    "id2label": {"0": "LABEL_0"},
    "label2id": {"LABEL_0": 0},
    "sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"},
}

_NEGATION_PREFIXES = "isnot", "doesnot", "not", "non", "no", "ir", "un", "in", "dis", "mis", "off"
_POSITIVE_PATTERN = re.compile(
    r"(is|on)?(rel|relevan(t|ce|cy)|related|pos|positive|yes|y|true|match(es|ed|ing)?|entail(s|ed|ment)?|similar"
    r"|duplicate|paraphrase|equivalent|correct|good|useful|helpful|(has)?answer(s|able)?|support(s|ed)?|click(ed)?|hit"
    r"|topic|accept(ed|able)?)"
)
_NEGATIVE_PATTERN = re.compile(r"neg|negative|no|n|none|false|contradiction|different|bad|wrong|miss|reject(ed)?|other")


def reduce_to_relevance_logit(tensors: Weights, classifier_name: str, config: dict[str, Any]) -> None:
    """Reduce the layer `classifier_name` in `tensors` to the log-odds of the label that `config` names as relevant.

    A head for another task, with more labels or with two that do not denote relevance, is removed.
    """
    for key in {f"{classifier_name}.weight", f"{classifier_name}.bias"} & tensors.keys():
        tensor = tensors.pop(key)
        labels = _read_labels(config, len(tensor))
        if len(tensor) == 1:
            tensors[key] = -tensor if _get_polarity(labels[0]) < 0 else tensor
        elif len(tensor) == 2 and (sign := _compare_labels(*labels)):
            tensors[key] = sign * tensor.float().diff(dim=0)


def _read_labels(config: dict[str, Any], label_count: int) -> list[str]:
    """Return the normalised name of each label, from id2label or, where that has only defaults, from label2id."""
    default_labels = [f"label{index}" for index in range(label_count)]
    inverted = {index: label for label, index in (config.get("label2id") or {}).items()}
    for id2label in config.get("id2label") or {}, inverted:
        labels_by_index = {
            str(index): re.sub(r"[\W_](?!\d)|[_ ]", "", str(label)).casefold() for index, label in id2label.items()
        }
        labels = [labels_by_index.get(str(index), default) for index, default in enumerate(default_labels)]
        if len(labels_by_index) == label_count and labels != default_labels:
            return labels
    return default_labels


def _compare_labels(first: str, second: str) -> int:
    """Return 1 if `second` is the relevant label, -1 if `first` is, and 0 if the names are ambiguous."""
    numbers = [re.fullmatch(r"(?:label|class)?([+-]?\d+(?:\.\d+)?)", label) for label in (first, second)]
    if numbers[0] and numbers[1]:
        difference = float(numbers[1][1]) - float(numbers[0][1])
    else:
        difference = _get_polarity(second) - _get_polarity(first)
    return (difference > 0) - (difference < 0)


def _get_polarity(label: str) -> int:
    """Return 1 for a name that denotes relevance, -1 for one that denotes its absence, and otherwise 0."""
    if _POSITIVE_PATTERN.fullmatch(label):
        return 1
    stems = (label.removeprefix(prefix) for prefix in _NEGATION_PREFIXES)
    return -1 if _NEGATIVE_PATTERN.fullmatch(label) or any(map(_POSITIVE_PATTERN.fullmatch, stems)) else 0
