"""Memory for the compiled kernels. Sizes are in 32-bit words."""

import math
import mmap
import sys
import threading
import weakref
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lcerank.nn.backends.cpu.kernels.vectors import Matrix

_HUGE_PAGE_WORDS = 2**19
_MIN_POOLED_WORDS = 16_384  # The system allocator caches smaller blocks itself.


def allocate_zeros(*size: int) -> NDArray[np.float32]:
    """Return an anonymous memory map, whose pages are allocated when first written and released with the array."""
    word_count = math.prod(size)
    alignment = _HUGE_PAGE_WORDS if word_count >= _HUGE_PAGE_WORDS // 2 else 1
    pages = mmap.mmap(-1, 4 * (word_count + 2 * alignment), access=mmap.ACCESS_COPY)
    if sys.platform == "linux" and alignment > 1:
        with suppress(OSError):  # Some Linux kernels are built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, dtype=np.float32)
    start = -block.ctypes.data // 4 % alignment
    return block[start : start + word_count].reshape(size)


def as_matrix(tensor: Tensor) -> Matrix:
    """Return the address and row stride of `tensor`, which the caller must keep alive."""
    assert tensor.dtype == torch.float32
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    return tensor.data_ptr(), tensor.shape[-1]


class _Scratch(threading.local):
    def __init__(self, word_count: int) -> None:
        self.memory = allocate_zeros(word_count)
        self.address_range = self.memory.ctypes.data, self.memory.ctypes.data + self.memory.nbytes


class Workspace:
    """Thread-local scratch memory, and a pool of freed tensors.

    The system allocator unmaps large blocks immediately, and the page faults of mapping them again cost as much as
    the arithmetic on them. The pool is last in, first out, because the block freed last is still in the cache.
    """

    def __init__(self, scratch_words: int) -> None:
        self._scratch = _Scratch(scratch_words)
        self._free_blocks: dict[tuple[int, int], list[NDArray[np.float32]]] = {}

    @property
    def scratch(self) -> tuple[int, int]:
        return self._scratch.address_range

    def allocate_tensor(self, row_count: int, width: int) -> Tensor:
        """Return an uninitialised float32 tensor."""
        if row_count * width < _MIN_POOLED_WORDS:
            return torch.empty(row_count, width, dtype=torch.float32, device="cpu")
        # Unwritten pages use no memory, so one large size class for all typical batches minimises the pool.
        size = max(8192, 1 << (row_count - 1).bit_length()), width
        free_blocks = self._free_blocks.setdefault(size, [])
        try:
            block = free_blocks.pop()
        except IndexError:
            block = allocate_zeros(*size)
        view = block[:row_count]
        weakref.finalize(view, free_blocks.append, block).atexit = False
        return torch.from_numpy(view)
