"""Export a model to ONNX Runtime and OpenVINO, with the optimizations that their documentation recommends."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

from bench.cache import get_or_create_directory
from bench.models import Model
from bench.processes import run_in_subprocess

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def pad_encodings(encodings: list, multiple: int = 1, max_length: int = 512) -> dict[str, np.ndarray]:
    padded_length = min(-(-max(map(len, encodings)) // multiple) * multiple, max_length)
    arrays = np.zeros((len(INPUTS), len(encodings), padded_length), np.int64)
    for row, encoding in enumerate(encodings):
        arrays[:, row, : len(encoding)] = encoding.ids, encoding.attention_mask, encoding.type_ids
    return dict(zip(INPUTS, arrays, strict=True))


def export_model(runtime: str, precision: str, model: Model, calibration: list[tuple[str, str]]) -> Path:
    """Return the cached model file for `runtime` (onnx or openvino) and `precision`, exporting it if necessary."""
    file_name, write, quantize = {
        "onnx": ("model.onnx", _write_onnx, _quantize_onnx),
        "openvino": ("model.xml", _write_openvino, _quantize_openvino),
    }[runtime]
    float_path = (
        get_or_create_directory(
            runtime, model.key, lambda directory: run_in_subprocess(write, model, directory / file_name)
        )
        / file_name
    )
    if precision != "int8":
        return float_path
    inputs = (model, calibration) if runtime == "openvino" else ()
    return (
        get_or_create_directory(
            f"{runtime}-int8",
            model.key,
            lambda directory: run_in_subprocess(quantize, float_path, directory / file_name, *inputs),
        )
        / file_name
    )


def _build_traceable_module(model: Model, attention: str):
    import torch
    from transformers import AutoModelForSequenceClassification

    class LogitsModule(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForSequenceClassification.from_pretrained(
                model.directory, attn_implementation=attention
            )

        def forward(self, input_ids, attention_mask, token_type_ids):
            return self.model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids).logits

    # The example needs padding, or tracing omits the attention mask.
    example = pad_encodings(
        model.load_tokenizer().encode_batch([("a query", "a text"), ("a query", "a text that is longer")])
    )
    return LogitsModule().eval(), tuple(map(torch.from_numpy, example.values()))


def _write_onnx(model: Model, path: Path) -> None:
    import torch
    from onnxruntime.transformers.optimizer import optimize_model

    axes = {name: {0: "batch", 1: "length"} for name in INPUTS} | {"logits": {0: "batch"}}
    names = {"input_names": INPUTS, "output_names": ["logits"]}
    torch.onnx.export(
        *_build_traceable_module(model, "eager"), path, **names, dynamic_axes=axes, opset_version=17, dynamo=False
    )
    layer_count, hidden_size, head_count, _ = model.shape
    optimized = optimize_model(str(path), "bert", num_heads=head_count, hidden_size=hidden_size)
    fused_counts = optimized.get_fused_operator_statistics()
    if fused_counts["Attention"] != layer_count:
        raise RuntimeError(
            f"ONNX Runtime did not fuse every layer's attention, so the comparison would be unfair: {fused_counts}"
        )
    optimized.save_model_to_file(str(path))


def _quantize_onnx(source_path: Path, path: Path) -> None:
    from onnx import TensorProto
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(source_path, path, per_channel=True, extra_options={"DefaultTensorType": TensorProto.FLOAT})


def _write_openvino(model: Model, path: Path) -> None:
    import openvino

    module, example = _build_traceable_module(model, "sdpa")
    converted = openvino.convert_model(module, example_input=example, input=[(name, [-1, -1]) for name in INPUTS])
    openvino.save_model(converted, path, compress_to_fp16=False)


def _quantize_openvino(source_path: Path, path: Path, model: Model, calibration: list[tuple[str, str]]) -> None:
    import nncf
    import openvino

    encodings = model.load_tokenizer().encode_batch(calibration)
    with redirect_stdout(sys.stderr):  # NNCF prints progress bars to stdout.
        quantized = nncf.quantize(
            openvino.Core().read_model(source_path),
            nncf.Dataset([pad_encodings([encoding]) for encoding in encodings]),
            model_type=nncf.ModelType.TRANSFORMER,
            subset_size=len(encodings),
            # The head's cost is negligible, and quantizing it causes many tied scores.
            ignored_scope=nncf.Scope(patterns=[".*pooler.*", ".*classifier.*"]),
        )
    openvino.save_model(quantized, path, compress_to_fp16=False)
