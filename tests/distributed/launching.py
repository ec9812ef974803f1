"""Helpers for the multi-process tests."""

import socket
from dataclasses import replace

import models
import torch
from safetensors.torch import load_file


def create_uneven_groups():
    """Return groups of 2 to 11 documents, so that most are shorter than the group size."""
    groups = models.create_groups(11)
    return replace(groups, negatives=[pool[: 1 + i] for i, pool in enumerate(groups.negatives)])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_same_weights(actual, expected, initial):
    """Compare two model directories, to 1% of the largest weight update since the model in `initial`."""
    actual, expected, initial = (load_file(path / "model.safetensors") for path in (actual, expected, initial))
    max_update = max((expected[name] - initial[name]).abs().max().item() for name in expected)
    assert max_update > 1e-4
    for name in expected:
        # Attention is invariant to the key bias, so its gradient is rounding error, which Adam amplifies.
        tolerance = max_update / (10 if name.endswith("key.bias") else 100)
        torch.testing.assert_close(actual[name], expected[name], atol=tolerance, rtol=0, msg=name)
