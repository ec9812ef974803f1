"""torch's fused AdamW, with the loss scaling that fp16 needs."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lcerank.nn.backends import adamw
from lcerank.nn.backends.protocol import AllReduce
from lcerank.nn.model_config import Weights
from lcerank.nn.ops import Ops


class TorchAdamW:
    """An `Optimizer` with one replica. A step does not synchronise with the device."""

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        bind_ops: Callable[[Weights], Ops],
        weight_decay: float,
        word_rate: float,
    ) -> None:
        self.weights = {name: weight.to(device, copy=True) for name, weight in weights.items()}
        element_count = sum(adamw.count_blocks(weights)) * adamw.BLOCK_SIZE
        self._gradient = torch.zeros(element_count, dtype=torch.float32, device=device)
        self.replicas = [adamw.create_replica(self.weights, self._gradient)]
        self.replica_ops: Sequence[Ops] = [bind_ops(self.replicas[0])]
        self.inference_ops = bind_ops(self.weights)
        groups = [
            {"params": [self.replicas[0][name] for name in names], "weight_decay": decay, "lr_multiplier": multiplier}
            for (decay, multiplier), names in adamw.group_weight_names(weights, weight_decay, word_rate).items()
        ]
        self._adamw = torch.optim.AdamW(groups, betas=(adamw.BETA1, adamw.BETA2), eps=adamw.EPSILON, fused=True)
        self._scaler = torch.amp.GradScaler(device.type, 2.0**10, enabled=self.inference_ops.precision == "fp16")

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self._scaler.scale(loss)

    def step(self, learning_rate: float, token_ids: NDArray[np.int32], all_reduce: AllReduce | None = None) -> None:
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate * group["lr_multiplier"]
        if all_reduce:
            all_reduce(self._gradient)
        self._scaler.unscale_(self._adamw)
        torch.nn.utils.clip_grad_norm_(self.replicas[0].values(), adamw.MAX_GRADIENT_NORM)
        self._scaler.step(self._adamw)
        self._scaler.update()
        self._gradient.zero_()

    def state_dict(self) -> dict[str, Tensor]:
        moments = self._adamw.state_dict()["state"]
        return (
            {f"weights/{name}": weight for name, weight in self.weights.items()}
            | {f"adamw/{index}/{name}": value for index, values in moments.items() for name, value in values.items()}
            | {f"scaler/{name}": torch.tensor(value) for name, value in self._scaler.state_dict().items()}
        )

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            if key.startswith("adamw/"):
                _, index, name = key.split("/")
                moments.setdefault(int(index), {})[name] = value
        for name, weight in self.weights.items():
            weight.copy_(state[f"weights/{name}"])
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": moments})
        self._scaler.load_state_dict({name: state[f"scaler/{name}"].item() for name in self._scaler.state_dict()})
