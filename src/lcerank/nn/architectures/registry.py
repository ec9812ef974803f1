"""The architectures that run on packed batches, by the `model_type` in config.json."""

from collections.abc import Callable
from typing import NamedTuple

from lcerank.nn.architectures import bert, modernbert, transformers_fallback, transformers_loader
from lcerank.nn.checkpoint_files import CheckpointFiles, ParsedCheckpoint
from lcerank.nn.encoder import Encoder
from lcerank.nn.ops import Ops


class Architecture(NamedTuple):
    # Returns None for a variant that `encoder_class` would not score as transformers does.
    parse_checkpoint: Callable[[CheckpointFiles], ParsedCheckpoint | None]
    encoder_class: type[Encoder]


ARCHITECTURES = {
    **dict.fromkeys(bert.FAMILIES, Architecture(bert.parse_checkpoint, bert.BertEncoder)),
    "modernbert": Architecture(modernbert.parse_checkpoint, modernbert.ModernBertEncoder),
}


def parse_checkpoint(files: CheckpointFiles) -> ParsedCheckpoint:
    """Parse `files` with their registered architecture, or else with transformers."""
    architecture = ARCHITECTURES.get(files.model_type)
    return (architecture and architecture.parse_checkpoint(files)) or transformers_loader.parse_checkpoint(files)


def create_encoder(ops: Ops) -> Encoder:
    """Return the encoder of `ops.config`, which computes with `ops` and its weights."""
    if ops.config.is_packed:
        return ARCHITECTURES[ops.config.model_type].encoder_class(ops.config, ops)
    return transformers_fallback.FallbackEncoder(ops.config, ops)
