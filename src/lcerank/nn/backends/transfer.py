"""Copies from the host to a device."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def copy_to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. A CUDA copy is asynchronous, and a CPU tensor shares the memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
