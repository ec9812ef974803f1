"""The forward pass over a `PackedBatch`. Training and scoring share one implementation on every device."""

from torch import Tensor

from lcerank.nn.batch import PackedBatch
from lcerank.nn.model_config import ModelConfig
from lcerank.nn.ops import Ops


class Encoder:
    """A forward pass in steps, so that early exit can stop between layers.

    Packed architectures implement `embed_tokens`, `run_layers`, `run_layer_on_query_tokens` and
    `run_last_layer_and_head`. The transformers fallback overrides `score_batch` and `compute_hidden_states` instead.
    """

    def __init__(self, config: ModelConfig, ops: Ops) -> None:
        self.config = config
        self.ops = ops

    def score_batch(self, batch: PackedBatch) -> Tensor:
        """Return a float32 logit for each pair of `batch`."""
        return self.ops.run_forward(self._compute_logits, batch)

    def _compute_logits(self, batch: PackedBatch) -> Tensor:
        x = self.run_layers(self.embed_tokens(batch), batch, 0, self.config.layer_count - 1)
        return self.run_last_layer_and_head(x, batch)

    def compute_hidden_states(self, batch: PackedBatch) -> Tensor:
        """Return the last layer's [token_count, hidden_size] output. Requires `config.per_token_output`."""
        return self.run_layers(self.embed_tokens(batch), batch, 0, self.config.layer_count)

    def embed_tokens(self, batch: PackedBatch) -> Tensor:
        """Return the first layer's [token_count, hidden_size] input."""
        raise NotImplementedError

    def run_layers(self, x: Tensor, batch: PackedBatch, start: int, stop: int) -> Tensor:
        """Return the hidden states `x` after the layers in `range(start, stop)`."""
        raise NotImplementedError

    def run_layer_on_query_tokens(self, x: Tensor, batch: PackedBatch, layer_index: int) -> Tensor:
        """Return the output of layer `layer_index` for the query tokens only, at about a third of the layer's cost."""
        raise NotImplementedError

    def run_last_layer_and_head(self, x: Tensor, batch: PackedBatch) -> Tensor:
        """Return a logit for each pair from `x`, the last layer's input."""
        raise NotImplementedError
