"""A program for one or several processes. Each writes its results to its own working directory."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from lcerank import Groups, Recipe, distributed, train
from lcerank.config.runtime import RuntimeConfig
from lcerank.errors import InputError
from lcerank.reranking.finetuning.task import CrossEncoderTask, DocumentExample
from lcerank.storage.cache import get_or_create_entry
from lcerank.storage.resume import open_resume_directory
from lcerank.training.gradient_cache import accumulate_gradients


def save_group_gradient(groups, recipe):
    """Save this process's gradient for one group. With several processes, force gradient caching."""
    task = CrossEncoderTask(groups, recipe.replace(group_size=9), RuntimeConfig(device="cpu", threads=1))
    pairs = task.tokenizer.encode_pairs(max(task.sample_texts(0, len(groups)), key=len))
    if distributed.get_world_size() > 1:
        task.model.max_activation_tokens = task.model.micro_batch_tokens = 40
    accumulate_gradients(task, [[DocumentExample(pair, seed, 1) for seed, pair in enumerate(pairs)]])
    gradient = {name: weight.grad.clone() for name, weight in task.model.optimizer.replicas[0].items()}
    safetensors.torch.save_file(gradient, "gradient.safetensors")


def gather_item_ranks(count):
    rank = distributed.get_rank()
    return distributed.sharded(count, lambda shard: np.array([[i, rank] for i in range(count)[shard]])).tolist()


def get_cached_item_ranks(key, together):
    def create_entry(directory):
        (directory / "file").write_text(json.dumps(gather_item_ranks(2)))

    return get_or_create_entry(
        "test", key, create_entry, lambda directory: json.loads((directory / "file").read_text()), together
    )


def read_resumed_file():
    output = distributed.own("job")
    try:
        with open_resume_directory(output, "key") as directory:
            if distributed.is_main_process():
                (directory / "part").mkdir()
                (directory / "part/done").write_text("half")
            raise InterruptedError
    except InterruptedError:
        with open_resume_directory(output, "key") as directory:
            return (directory / "part/done").read_text()


def run_scenarios(groups, recipe):
    for name, settings in ("lce", {}), ("pointwise", {"loss": "pointwise", "teacher": recipe.model, "windows": "max"}):
        train(groups, distributed.own(name), replace(recipe, **settings), device="cpu", threads=1)
    save_group_gradient(groups, recipe)
    results = {
        "sharded": [gather_item_ranks(5), gather_item_ranks(1)],
        "once": distributed.once(lambda: [Path.cwd().name, distributed.get_world_size()]),
        "cache": [get_cached_item_ranks("alone", together=False), get_cached_item_ranks("together", together=True)],
        "resume": read_resumed_file(),
    }
    if not distributed.is_main_process():
        with pytest.raises(InputError, match=r"distributed\.own"):
            distributed.mirror(Path("shared-directory"))
    try:
        gather_item_ranks(3 + distributed.get_rank())
    except InputError as error:
        results["mismatch"] = str(error)
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    with distributed.together():
        run_scenarios(Groups.read(sys.argv[1]), Recipe.read(sys.argv[2]))
        if distributed.get_rank() == 1:
            raise InputError("Simulated failure.")
        distributed.wait_at_barrier("unreachable")
