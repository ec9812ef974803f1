"""Connects a computation and its hand-written backward pass to torch's autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def attach_backward(output: Tensor, backward: Callable[[Tensor], Tensor | None], *inputs: Tensor) -> Tensor:
    """Return `output` as a function of `inputs`. `backward` maps its gradient to the gradient of every input."""
    return _KernelFunction.apply([output], backward, *inputs) if inputs[0].requires_grad else output


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, outputs: list[Tensor], backward: Callable[[Tensor], Tensor | None], *inputs: Tensor
    ) -> Tensor:
        ctx.compute_gradient, ctx.input_count = backward, len(inputs)
        return outputs.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        compute_gradient, ctx.compute_gradient = ctx.compute_gradient, None  # Frees the closure's activations.
        return None, None, *[compute_gradient(gradient.contiguous())] * ctx.input_count
