"""The choice of device, precision and backend."""

from collections.abc import Iterator

import torch

from lcerank.errors import InputError
from lcerank.nn.backends.cpu.backend import CpuBackend
from lcerank.nn.backends.cpu.kernels.tile import NATIVE_BF16
from lcerank.nn.backends.cpu.ops import fits_kernels
from lcerank.nn.backends.cuda.backend import CudaBackend
from lcerank.nn.backends.protocol import Backend
from lcerank.nn.backends.pytorch.backend import TorchBackend
from lcerank.nn.model_config import ModelConfig
from lcerank.parallel import resolve_thread_count

PRECISIONS = "auto", "fp32", "bf16", "fp16", "int8"

_BACKENDS: dict[str, type[TorchBackend]] = {"cpu": CpuBackend, "cuda": CudaBackend, "mps": TorchBackend}


def select_backend(
    config: ModelConfig,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    training: bool = False,
) -> Backend:
    """Return the backend that runs a model of `config` on `device`, with each `auto` resolved."""
    if precision not in PRECISIONS:
        raise InputError(f"Unknown precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")
    resolved = resolve_device(device)
    if precision == "auto":
        precision = _select_precision(config, resolved, training)
    if precision == "int8" and (training or resolved.type != "cpu"):
        raise InputError("precision='int8' supports only scoring on the CPU. Use precision='auto'.")
    if precision == "int8" and not fits_kernels(config):
        size_requirement = "layer sizes that are multiples of 64 and a head size that is a multiple of 32"
        requirement = size_requirement if config.is_packed else "a model that does not run through transformers"
        raise InputError(f"precision='int8' requires {requirement}. Use precision='auto'.")
    return _BACKENDS[resolved.type](config, resolved, precision, resolve_thread_count(threads))


def resolve_device(name: str) -> torch.device:
    """Resolve `name` to an available device. `cpu` makes no CUDA call, which would break CUDA in a forked child."""
    if str(name) == "cpu":
        return torch.device("cpu")
    device_names = list(_list_devices())
    resolved = device_names[0] if name == "auto" else str(name)
    if name in ("auto", "cuda") and "cuda:0" in device_names:
        # Until CUDA is initialised, the current device is 0. Under torchrun each process has set its own.
        resolved = f"cuda:{torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"
    if resolved not in device_names:
        raise InputError(f"Device {name!r} is not available. Choose from auto, {', '.join(device_names)}.")
    return torch.device(resolved)


def count_workers(device: torch.device, threads: int | None) -> int:
    """Return how many batches `device` runs concurrently, for a model that has no `Backend`."""
    return resolve_thread_count(threads) if device.type == "cpu" else 1


def _list_devices() -> Iterator[str]:
    if torch.cuda.is_available():
        yield from (f"cuda:{index}" for index in range(torch.cuda.device_count()))
    if torch.backends.mps.is_available():
        yield "mps"
    yield "cpu"


def _select_precision(config: ModelConfig, device: torch.device, training: bool) -> str:
    if device.type == "cuda":
        # fp16 has the longer mantissa, which suits scoring; bf16 has the exponent range that gradients need.
        # Many other architectures were trained in bf16, and overflow in fp16.
        needs_range = training or not config.is_packed
        return "bf16" if needs_range and torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"
    return "bf16" if device.type == "cpu" and NATIVE_BF16 and fits_kernels(config) else "fp32"
