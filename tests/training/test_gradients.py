import math
from dataclasses import replace

import models
import numpy as np
import pytest
import torch
from models import MINILM, TINY, create_pairs, load_reference, save_random_model
from torch.nn import functional

from lcerank.config.recipe import PLAIN_LCE, Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.reranking.finetuning.task import CrossEncoderTask, DocumentExample
from lcerank.training.gradient_cache import accumulate_gradients
from lcerank.training.loop import train_step
from lcerank.training.losses import compute_lce_loss, compute_pointwise_loss
from lcerank.training.task import TrainingExample

GROUP_SIZES = [4, 2, 3]
TEXTS = create_pairs(sum(GROUP_SIZES))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def create_task_and_batch(model, *, dropout=False, threads=2, device="cpu", **settings):
    recipe = Recipe(**PLAIN_LCE | {"model": model, "precision": "fp32"} | settings)
    task = CrossEncoderTask(models.create_groups(2), recipe, RuntimeConfig(device=device, threads=threads))
    seeds = np.random.default_rng(0).integers(2**32, size=len(TEXTS)) if dropout else [None] * len(TEXTS)
    examples = (
        DocumentExample(pair, seed, 1) for pair, seed in zip(task.tokenizer.encode_pairs(TEXTS), seeds, strict=True)
    )
    return task, [[next(examples) for _ in range(size)] for size in GROUP_SIZES]


def sum_gradients(task):
    replicas = task.model.optimizer.replicas
    return {name: sum(replica[name].grad for replica in replicas).cpu() for name in replicas[0]}


def record_forward_examples(task):
    """Return a list that receives each example that goes through a forward pass of `task`."""
    recorded, compute_outputs = [], task.compute_outputs
    task.compute_outputs = lambda *args: recorded.extend(args[-1]) or compute_outputs(*args)
    return recorded


def compute_reference_loss(logits, loss="lce"):
    if loss == "lce":
        groups = logits[:, 0].split(GROUP_SIZES)
        return torch.stack([functional.cross_entropy(group, torch.tensor(0)) for group in groups]).mean()
    labels = torch.cat([torch.arange(size) == 0 for size in GROUP_SIZES]).float()
    return functional.binary_cross_entropy_with_logits(logits[:, 0], labels)


def get_reference_tensor(tensors, name, task):
    return torch.cat(
        [tensors[checkpoint_name] for checkpoint_name in task.checkpoint.config.get_checkpoint_names(name)]
    )


def assert_gradients_equal_reference(task, reference_model):
    expected = {name: weight.grad for name, weight in reference_model.named_parameters()}
    assert max(gradient.abs().max() for gradient in expected.values()) > 0.05
    for name, gradient in sum_gradients(task).items():
        torch.testing.assert_close(gradient, get_reference_tensor(expected, name, task), atol=1e-4, rtol=1e-4, msg=name)


def assert_step_matches_transformers(model, loss="lce", **options):
    task, batch = create_task_and_batch(model, loss=loss, **options)
    reference_model, compute_logits = load_reference(model)
    expected_loss = compute_reference_loss(compute_logits(TEXTS), loss)
    expected_loss.backward()
    assert accumulate_gradients(task, batch).item() == pytest.approx(expected_loss.item(), abs=1e-4)
    assert_gradients_equal_reference(task, reference_model)


def test_losses_match_hand_computed_values():
    logits = torch.tensor([1.0, 2.0, 5.0, 3.0, 1.0]).log()  # The positives' softmax probabilities are 1/8 and 3/4.
    assert compute_lce_loss(logits, [3, 2]).item() == pytest.approx(math.log(8) + math.log(4 / 3))
    assert compute_lce_loss(logits + 50, [3, 2]).item() == pytest.approx(math.log(32 / 3), rel=1e-5)
    # The sigmoid probabilities of the correct labels are 1/2, 1/3, 1/6, 3/4 and 1/2.
    assert compute_pointwise_loss(logits, [3, 2]).item() == pytest.approx(math.log(2 * 3 * 6 * 4 / 3 * 2))


@pytest.mark.parametrize(("model", "loss"), [(MINILM, "lce"), (TINY, "lce"), (TINY, "pointwise")])
def test_gradients_match_transformers(model, loss):
    assert_step_matches_transformers(model, loss)


def test_pointwise_weight_adds_the_pointwise_loss():
    task, batch = create_task_and_batch(TINY, pointwise_weight=Recipe().pointwise_weight)
    reference_model, compute_logits = load_reference(TINY)
    logits = compute_logits(TEXTS)
    pointwise_loss = compute_reference_loss(logits, "pointwise") * sum(GROUP_SIZES) / len(GROUP_SIZES)
    expected_loss = compute_reference_loss(logits) + 0.2 * pointwise_loss
    expected_loss.backward()

    assert accumulate_gradients(task, batch).item() == pytest.approx(expected_loss.item(), abs=1e-4)
    assert_gradients_equal_reference(task, reference_model)


@pytest.mark.parametrize(("pointwise_weight", "is_frozen"), [(0.0, True), (0.2, False)])
def test_train_step_freezes_the_classifier_bias_only_for_plain_lce(pointwise_weight, is_frozen):
    task, batch = create_task_and_batch(TINY, pointwise_weight=pointwise_weight)
    train_step(task, batch, 1e-3)
    initial_bias = load_checkpoint(TINY).weights["classifier.bias"]
    assert torch.equal(task.model.copy_weights()["classifier.bias"], initial_bias) == is_frozen


@pytest.mark.parametrize(("settings", "has_dropout"), [({}, False), (PLAIN_LCE, True)])
def test_sample_batch_has_dropout_seeds_only_with_dropout_on(settings, has_dropout):
    task = CrossEncoderTask(models.create_groups(4), Recipe(model=TINY, **settings), RuntimeConfig())
    assert {example.dropout_seed is not None for group in task.sample_batch(1) for example in group} == {has_dropout}


@pytest.mark.parametrize("model_type", ["roberta", "xlm-roberta", "electra"])
def test_gradients_match_transformers_for_other_architectures(tmp_path, model_type):
    assert_step_matches_transformers(save_random_model(tmp_path, model_type))


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_match_transformers_without_compiled_kernels(tmp_path, device):
    assert_step_matches_transformers(save_random_model(tmp_path, hidden_size=48), device=device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "use_amx"), [("bf16", False), ("bf16", True), ("fp16", False)])
def test_mixed_precision_gradient_is_close_to_fp32(tmp_path, monkeypatch, precision, use_amx, device):
    monkeypatch.setattr("lcerank.nn.backends.cpu.ops._BF16_IN_TORCH", use_amx)
    model, flat_gradients = save_random_model(tmp_path), []
    for task_precision in "fp32", precision:
        task, batch = create_task_and_batch(model, precision=task_precision, device=device)
        accumulate_gradients(task, batch)
        flat_gradients.append(torch.cat([gradient.flatten() for gradient in sum_gradients(task).values()]).double())
    assert 0.995 < functional.cosine_similarity(*flat_gradients, dim=0) < 1


@pytest.mark.parametrize(("loss", "compiled"), [("lce", True), ("pointwise", True), ("lce", False)])
def test_micro_batching_preserves_the_gradient_with_dropout_and_one_forward_pass(tmp_path, loss, compiled):
    model = TINY if compiled else save_random_model(tmp_path, hidden_size=48)
    whole_task, batch = create_task_and_batch(model, dropout=True, threads=1, loss=loss)
    split_task, batch_without_dropout = create_task_and_batch(model, threads=3, loss=loss)
    split_task.model.micro_batch_tokens = 1
    split_task.model.max_activation_tokens = max(sum(len(example.pair) for example in group) for group in batch)
    forward_examples = record_forward_examples(split_task)

    expected_loss = accumulate_gradients(whole_task, batch).item()
    assert accumulate_gradients(split_task, batch).item() == pytest.approx(expected_loss, abs=1e-5)
    torch.testing.assert_close(sum_gradients(split_task), sum_gradients(whole_task), atol=1e-5, rtol=1e-4)
    assert len(forward_examples) == len(TEXTS)
    assert accumulate_gradients(whole_task, batch_without_dropout).item() != pytest.approx(expected_loss, abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("hidden_size", [64, 48])  # With and without the compiled kernels.
def test_gradient_caching_preserves_the_gradient_with_dropout(tmp_path, hidden_size, device):
    model = save_random_model(tmp_path, hidden_size=hidden_size)
    plain_task, batch = create_task_and_batch(model, dropout=True, threads=1, device=device)
    cached_task, _ = create_task_and_batch(model, threads=1, device=device)
    cached_task.model.max_activation_tokens = cached_task.model.micro_batch_tokens = 64
    forward_examples = record_forward_examples(cached_task)

    expected_loss = accumulate_gradients(plain_task, batch).item()
    assert accumulate_gradients(cached_task, batch).item() == pytest.approx(expected_loss, abs=1e-5)
    torch.testing.assert_close(sum_gradients(cached_task), sum_gradients(plain_task), atol=1e-5, rtol=1e-4)
    assert len(TEXTS) < len(forward_examples) < 2 * len(TEXTS)  # Retained activations are not recomputed.


def test_gradient_caching_matches_transformers_for_embeddings_with_a_whole_step_loss(tmp_path):
    def compute_in_batch_loss(embeddings):
        return functional.cross_entropy(embeddings[:4] @ embeddings[4:].T / 8, torch.arange(4))

    model = save_random_model(tmp_path)
    task, batch = create_task_and_batch(model)
    task.model.max_activation_tokens = task.model.micro_batch_tokens = 64
    task.compute_loss = lambda outputs, *_: compute_in_batch_loss(outputs.view(-1, 64))
    task.compute_outputs = lambda encoder, inputs, _: encoder.embed_tokens(inputs)[inputs.offsets[:-1] + 2]
    forward_examples = record_forward_examples(task)
    examples = [TrainingExample(example.pair, None, 64) for group in batch for example in group]
    reference_model, _ = load_reference(model)
    token_ids = torch.tensor([example.pair.query[:3].tolist() for example in examples])
    expected_loss = compute_in_batch_loss(reference_model.bert.embeddings(token_ids)[:, 2])
    expected_loss.backward()

    assert accumulate_gradients(task, [examples]).item() == pytest.approx(expected_loss.item(), abs=1e-4)
    expected_gradient = reference_model.bert.embeddings.word_embeddings.weight.grad
    assert expected_gradient.abs().max() > 0.05
    torch.testing.assert_close(sum_gradients(task)["words.weight"], expected_gradient, atol=1e-4, rtol=1e-4)
    assert len(forward_examples) > len(examples)


@pytest.mark.parametrize("loss", ["lce", "pointwise"])
def test_distillation_mixes_teacher_probabilities_into_the_targets(tmp_path, loss):
    model = save_random_model(tmp_path)
    task, batch = create_task_and_batch(model, loss=loss, label_weight=0.3)
    teacher_scores = torch.linspace(-3, 4, sum(GROUP_SIZES)).roll(2)
    scores = iter(teacher_scores.tolist())
    accumulate_gradients(task, [[replace(example, teacher_score=next(scores)) for example in group] for group in batch])

    reference_model, compute_logits = load_reference(model)
    grouped_logits = compute_logits(TEXTS)[:, 0].split(GROUP_SIZES)
    for logits, teacher_logits in zip(grouped_logits, teacher_scores.split(GROUP_SIZES), strict=True):
        labels = 0.3 * (torch.arange(len(logits)) == 0)
        if loss == "lce":
            group_loss = functional.cross_entropy(logits, labels + 0.7 * teacher_logits.softmax(0)) / len(GROUP_SIZES)
        else:
            targets = labels + 0.7 * teacher_logits.sigmoid()
            group_loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(TEXTS)
        group_loss.backward(retain_graph=True)
    assert_gradients_equal_reference(task, reference_model)


@pytest.mark.parametrize("device", DEVICES)
def test_train_step_matches_torch_adamw_with_gradient_clipping(tmp_path, device):
    model = save_random_model(tmp_path)
    task, batch = create_task_and_batch(model, weight_decay=0.5, word_rate=2.5, device=device)
    reference_model, compute_logits = load_reference(model)
    expected = dict(reference_model.named_parameters())
    parameter_groups = [{"params": [weight], "weight_decay": 0.5 * (weight.dim() > 1)} for weight in expected.values()]
    parameter_groups[list(expected).index("bert.embeddings.word_embeddings.weight")]["lr"] = 2.5e-3
    optimizer = torch.optim.AdamW(parameter_groups, lr=1e-3)
    gradient_norms = []
    for _ in range(3):
        compute_reference_loss(compute_logits(TEXTS)).backward()
        gradient_norms.append(torch.nn.utils.clip_grad_norm_(expected.values(), 1.0))
        optimizer.step()
        optimizer.zero_grad()
        train_step(task, batch, 1e-3)
    assert max(gradient_norms) > 1
    used_token_ids = sorted(
        {token for pair in task.tokenizer.encode_pairs(TEXTS) for token in (*pair.query, *pair.document)}
    )
    for name, weight in task.model.copy_weights().items():
        # The loss is invariant to these, so their gradient is rounding error, which Adam amplifies.
        if name in ("classifier.bias", "last.key.bias") or name.endswith("qkv.bias"):
            continue
        rows = used_token_ids if name == "words.weight" else slice(None)
        expected_weight = get_reference_tensor(expected, name, task)
        torch.testing.assert_close(weight[rows], expected_weight[rows], atol=5e-5, rtol=0, msg=name)
