"""Export of a reranker to ONNX."""

import logging
import platform
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lcerank import progress
from lcerank.errors import MissingExtraError, ModelError, require_extra
from lcerank.nn.architectures import transformers_loader
from lcerank.nn.architectures.transformers_fallback import FallbackConfig, build_padded_inputs, set_parameters
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.checkpoint import Checkpoint, convert_tensors, load_checkpoint
from lcerank.nn.checkpoint_files import CheckpointFiles
from lcerank.nn.saving import write_classifier
from lcerank.nn.transformers_logging import silence_transformers
from lcerank.reranking.scorer import Scorer
from lcerank.storage.artifacts import StrPath, check_output, write_artifact

KIND, VERSION = "ONNX export", 1
_ONNX_FILE = "model.onnx"

_TOLERANCE = 1e-3  # Absolute for logits up to 1, and otherwise relative to the largest magnitude.
_TEST_SENTENCE = "A reranker reads the query and the document together, and gives them one score. "
# A padded batch, a single pair, and a batch longer than any local attention window.
_TEST_BATCHES = (
    [("what does a reranker read?", _TEST_SENTENCE), ("score", ""), ("Crème brûlée", 3 * _TEST_SENTENCE)],
    [("one pair", _TEST_SENTENCE)],
    [("a long document", 50 * _TEST_SENTENCE), ("a short one", _TEST_SENTENCE)],
)


def export(model: str | Path, output: StrPath, *, overwrite: bool = False) -> float:
    """Write `model` to `output` as a float32 `model.onnx` with dynamic axes, with its tokenizer and manifest.

    Nothing is written unless ONNX Runtime reproduces lcerank's logits. Return their maximum absolute difference.
    """
    if sys.version_info >= (3, 15) and find_spec("onnxruntime") is None:
        raise MissingExtraError(
            f"ONNX export requires onnxruntime, and version 1.32 has no build for Python {platform.python_version()}. "
            "Run the export under Python 3.14 with the 'onnx' extra, or install a later onnxruntime if one exists."
        )
    with require_extra("onnx"):
        import onnxruntime
        import onnxscript  # noqa: F401
    check_output(output, KIND, overwrite)
    checkpoint = load_checkpoint(model)
    scorer = Scorer(checkpoint, select_backend(checkpoint.config, "cpu", "fp32", None))
    batches = [scorer.pair_tokenizer.encode_pairs(texts) for texts in _TEST_BATCHES]
    manifest = {"layout": checkpoint.input_format.to_json(), "policy": checkpoint.manifest.get("policy")}
    progress.log_message(f"Exporting {checkpoint.name}.")
    with write_artifact(output, KIND, VERSION, manifest, overwrite) as directory:
        config = _write_onnx(checkpoint, directory, batches[0])
        session = onnxruntime.InferenceSession(directory / _ONNX_FILE, providers=["CPUExecutionProvider"])
        max_difference = max(_compare_logits(session, scorer, config, pairs) for pairs in batches)
        del session  # Windows cannot move a directory with an open file.
    return max_difference


def _build_inputs(config: FallbackConfig, pairs: list[Pair]) -> dict[str, Tensor]:
    return build_padded_inputs(PackedBatch(pairs, torch.device("cpu")), config.pad_token_id, config.uses_segments)


def _write_onnx(checkpoint: Checkpoint, directory: Path, example_pairs: list[Pair]) -> FallbackConfig:
    """Trace transformers' padded forward pass, which is the form that other runtimes optimise."""
    write_classifier(checkpoint, directory)
    parsed = transformers_loader.parse_checkpoint(CheckpointFiles.read(directory, per_token_output=False))
    config, weights = parsed.config, convert_tensors(parsed.read_tensors(), parsed.config)
    del parsed  # `parsed` memory-maps the weight files, which are deleted next.
    assert isinstance(config, FallbackConfig)
    for path in directory.glob("model*.safetensors*"):
        path.unlink()
    if config.pad_token_id is None:
        raise ModelError(
            f"{checkpoint.name} cannot be exported: it has no pad_token_id for batching. Use `lcerank serve`."
        )
    inputs, logger = _build_inputs(config, example_pairs), logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with silence_transformers():
            program = torch.onnx.export(
                set_parameters(config.network, weights),
                kwargs=inputs,
                output_names=["logits"],
                dynamic_shapes={name: {0: "batch", 1: "length"} for name in inputs},
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(
            f"{checkpoint.name} cannot be exported: torch.onnx tracing failed. Use `lcerank serve`."
        ) from error
    finally:
        logger.setLevel(previous_level)
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Remove stack traces, which contain local paths.
    program.save(directory / _ONNX_FILE)
    return config


def _compare_logits(session: Any, scorer: Scorer, config: FallbackConfig, pairs: list[Pair]) -> float:
    expected = scorer.backend.score_pairs(scorer.encoder, pairs).numpy()
    try:
        (logits,) = session.run(
            ["logits"], {name: value.numpy() for name, value in _build_inputs(config, pairs).items()}
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower class.
        raise ModelError(
            f"ONNX Runtime cannot run {scorer.name}, so nothing was written. Use `lcerank serve`."
        ) from error
    max_difference = float(np.abs(logits[:, 0] - expected).max())
    if not max_difference <= _TOLERANCE * max(np.abs(expected).max(), 1):
        raise ModelError(
            f"In ONNX Runtime the scores of {scorer.name} differ from lcerank's by {max_difference:.2g}, so nothing "
            "was written. Use `lcerank serve`."
        )
    return max_difference
