"""The reranking contenders. Each takes a query and texts, tokenizes them, and returns a score for each text.

Every contender's process imports this module, so libraries are imported lazily, to keep them out of the other
contenders' peak memory.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.exports import pad_encodings
from bench.models import Model
from lcerank.parallel import resolve_thread_count

Call = tuple[str, list[str]]  # a query and its candidates


class Contender:
    precision: str

    def score(self, query: str, texts: list[str]) -> np.ndarray:
        raise NotImplementedError

    def clear_cache(self) -> None:
        """Clear any cache of previously scored texts."""


def time_call(contender: Contender, call: Call) -> tuple[float, np.ndarray]:
    contender.clear_cache()
    start_time = time.perf_counter()
    scores = contender.score(*call)
    return time.perf_counter() - start_time, scores


def time_calls(contender: Contender, calls: list[Call]) -> float:
    return sum(time_call(contender, call)[0] for call in calls)


def get_precision(contender: Contender) -> str:
    return contender.precision


class LcerankContender(Contender):
    def __init__(self, model: Model, device: str, precision: str, adaptive: bool = False) -> None:
        from lcerank import Reranker

        self.reranker = Reranker.load(model.directory, precision=precision, device=device)
        self.precision, self.adaptive = self.reranker.precision, adaptive

    def clear_cache(self) -> None:
        self.reranker.forget()

    def score(self, query: str, texts: list[str]) -> np.ndarray:
        hits = self.reranker.rank(query, texts, adaptive=self.adaptive)
        return -np.argsort([hit.index for hit in hits])  # Only the order is compared.


class SentenceTransformers(Contender):
    """CrossEncoder, which sorts pairs by length. The parameter defaults match the library's."""

    def __init__(self, model: Model, device: str, precision: str = "fp32", batch: int = 32) -> None:
        import torch
        from sentence_transformers import CrossEncoder

        dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
        self.encoder = CrossEncoder(
            str(model.directory), device=device, model_kwargs={"dtype": dtype}, activation_fn=torch.nn.Identity()
        )
        self.precision, self.batch = precision, batch

    def score(self, query: str, texts: list[str]) -> np.ndarray:
        return self.encoder.predict([(query, text) for text in texts], batch_size=self.batch, show_progress_bar=False)


class _ExportedModelContender(Contender):
    """A runtime that receives small batches of similar length, longest first, directly from the Rust tokenizer."""

    def __init__(self, model: Model, batch: int, pad_to: int) -> None:
        self.tokenizer, self.max_length, self.batch, self.pad_to = (
            model.load_tokenizer(),
            model.max_length,
            batch,
            pad_to,
        )

    def run_batches(self, batches: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        raise NotImplementedError

    def score(self, query: str, texts: list[str]) -> np.ndarray:
        encodings = self.tokenizer.encode_batch_fast([(query, text) for text in texts])
        order = np.argsort([-len(encoding) for encoding in encodings])
        batch_indices = np.split(order, range(self.batch, len(order), self.batch))
        batches = [
            pad_encodings([encodings[row] for row in indices], self.pad_to, self.max_length)
            for indices in batch_indices
        ]
        return np.concatenate(self.run_batches(batches))[np.argsort(order), 0]


class OnnxRuntime(_ExportedModelContender):
    """With `streams`, each core runs separate batches; otherwise all cores share each batch."""

    def __init__(self, model: Model, model_path: Path, precision: str, streams: bool, batch: int) -> None:
        import onnxruntime

        super().__init__(model, batch, 1)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1 if streams else resolve_thread_count()
        self.session = onnxruntime.InferenceSession(model_path, options, providers=["CPUExecutionProvider"])
        self.pool = ThreadPoolExecutor(resolve_thread_count() if streams else 1)
        self.precision = precision

    def run_batches(self, batches: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        return list(self.pool.map(lambda batch: self.session.run(None, batch)[0], batches))


class OpenVino(_ExportedModelContender):
    """With `streams`, use the throughput hint and one stream per core; otherwise use the latency hint.

    `float_type` is the dtype of unquantized operations.
    """

    def __init__(
        self, model: Model, model_path: Path, precision: str, streams: bool, batch: int, pad_to: int, float_type: str
    ) -> None:
        import openvino

        super().__init__(model, batch, pad_to)
        settings = {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": str(resolve_thread_count())}
        settings = settings if streams else {"PERFORMANCE_HINT": "LATENCY"}
        settings |= {"INFERENCE_NUM_THREADS": resolve_thread_count(), "INFERENCE_PRECISION_HINT": float_type}
        compiled = openvino.Core().compile_model(model_path, "CPU", settings)
        is_float32 = compiled.get_property("INFERENCE_PRECISION_HINT") == openvino.Type.f32
        self.precision = "fp32" if is_float32 and precision != "int8" else precision
        self.queue = openvino.AsyncInferQueue(compiled)
        self.queue.set_callback(
            lambda request, output_buffer: output_buffer.append(request.get_output_tensor().data.copy())
        )

    def run_batches(self, batches: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
        output_buffers: list[list[np.ndarray]] = [[] for _ in batches]
        for batch, output_buffer in zip(batches, output_buffers, strict=True):
            self.queue.start_async(batch, output_buffer)
        self.queue.wait_all()
        return [output_buffer[0] for output_buffer in output_buffers]
