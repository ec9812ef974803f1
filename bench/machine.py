"""Hardware description and peak matrix multiplication throughput."""

import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import metadata
from typing import Any

from lcerank.parallel import resolve_thread_count

AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2",
}
AVX2_NOTE = (
    "torch, oneDNN, MKL and Numba are restricted to AVX2. ONNX Runtime and the tokenizers have no such setting,\n"
    "and use every instruction set of this processor."
)
_PACKAGES = {"lcerank", "torch", "numba", "transformers", "sentence-transformers", "onnxruntime", "openvino", "nncf"}


def describe_machine(device: str) -> dict[str, Any]:
    import torch

    capabilities = torch.cpu.get_capabilities()
    is_avx2_only = os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2"
    versions = {package.name.replace("_", "-"): package.version for package in metadata.distributions()}
    return {
        "processor": torch.cuda.get_device_name()
        if device == "cuda"
        else capabilities.get("cpu_name", platform.machine()),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "bf16": not is_avx2_only and any(capabilities.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16")),
        "cores": resolve_thread_count(),
        "versions": {name: versions[name] for name in sorted(_PACKAGES & versions.keys())},
    }


def measure_matmul_rates(device: str, hidden_size: int, intermediate_size: int) -> dict[str, float]:
    """Return torch's peak operations per second by precision, for the model's largest matmul on all cores."""
    import torch

    torch.set_num_threads(1)
    worker_count, token_count = (1, 32768) if device == "cuda" else (resolve_thread_count(), 1024)
    x, weight = (
        torch.randn(token_count, hidden_size, device=device),
        torch.randn(intermediate_size, hidden_size, device=device),
    )
    matmuls = [("int8", partial(torch._int_mm, x.to(torch.int8), weight.to(torch.int8).T))]
    for precision, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}.items():
        if device == "cuda" or precision != "fp16":
            matmuls.append((precision, partial(torch.nn.functional.linear, x.to(dtype), weight.to(dtype))))
    if device == "cpu" and torch.backends.mkldnn.is_available():
        onednn = torch.ops.mkldnn
        dtypes = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if onednn._is_mkldnn_bf16_supported() else {})
        for precision, dtype in dtypes.items():
            packed = onednn._reorder_linear_weight(weight.to(dtype), token_count)
            matmuls.append((precision, partial(onednn._linear_pointwise, x.to(dtype), packed, None, "none", [], "")))

    def measure_rate(matmul: Any) -> float:
        call_count, start_time = 0, time.perf_counter()
        while time.perf_counter() - start_time < 0.1:
            matmul()
            call_count += 1
        if device == "cuda":
            torch.cuda.synchronize()
        return call_count * 2 * token_count * hidden_size * intermediate_size / (time.perf_counter() - start_time)

    rates: dict[str, float] = {}
    with ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        for precision, matmul in matmuls * 4:
            rates[precision] = max(rates.get(precision, 0), sum(pool.map(measure_rate, [matmul] * worker_count)))
    return rates
