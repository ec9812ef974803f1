"""Loading of other architectures into transformers' built-in classes, never into a checkpoint's own code."""

import copy
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from lcerank.errors import LcerankError, MissingExtraError, ModelError
from lcerank.nn.architectures.transformers_fallback import (
    FallbackConfig,
    build_padded_inputs,
    remove_private_settings,
    set_parameters,
)
from lcerank.nn.batch import PackedBatch, Pair
from lcerank.nn.chat_templates import select_prompt
from lcerank.nn.checkpoint_files import CheckpointFiles, ParsedCheckpoint, read_tensors
from lcerank.nn.label_order import reduce_to_relevance_logit
from lcerank.nn.model_config import Weights
from lcerank.nn.prompts import Prompt, SpecialTokens
from lcerank.nn.transformers_logging import silence_transformers

_PROBE_TEXTS = "a short question", "a text to go with it"


def parse_checkpoint(files: CheckpointFiles) -> ParsedCheckpoint:
    if [module.kind for module in files.head_modules] not in ([], ["LogitScore"]):
        raise files.build_unsupported_head_error()
    # transformers no longer supports these types, and would silently use absolute positions.
    if str(embedding_type := files.config.get("position_embedding_type")).startswith(("relative_key", "alibi")):
        raise ModelError(
            f"its position_embedding_type is {embedding_type!r}, which is not supported. Choose another model."
        )
    try:
        with silence_transformers(), torch.no_grad():
            return _parse_checkpoint(files)
    except LcerankError:
        raise
    except ImportError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise MissingExtraError(
            f"transformers cannot import a module ({cause:.200}). Install or upgrade it."
        ) from error
    except Exception as error:  # The exception type depends on the architecture.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"transformers cannot load it as a {files.model_type} model ({cause:.200}). Choose another model."
        ) from error


def _parse_checkpoint(files: CheckpointFiles) -> ParsedCheckpoint:
    per_token_output, stored_tensors = files.per_token_output, read_tensors(files.directory)
    mapping_name = "MODEL_MAPPING" if per_token_output else "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    network, tensors = _build_network(files, mapping_name, stored_tensors)
    classifier_name = "classifier" if per_token_output else _reduce_to_one_label(files, network, tensors)
    is_classifier = f"{classifier_name}.weight" in tensors and not files.head_modules
    hf_tokenizer, tokenizer = _read_tokenizer(files, network.config, has_new_head=not is_classifier)
    is_trained = is_classifier or bool(files.head_modules)
    prompt = None if per_token_output else select_prompt(files, hf_tokenizer, tokenizer, is_trained)
    uses_segments = not prompt and _uses_segments(hf_tokenizer, tokenizer)
    probe = _encode_probe(tokenizer, prompt)
    if files.head_modules:
        tensors |= _convert_logit_score_head(files, stored_tensors, network, classifier_name, probe)
    pad_token_id = _find_safe_pad_token_id(network, probe, uses_segments)
    set_parameters(network, {name: weight.to("meta") for name, weight in network.named_parameters()})

    text_config, word_embeddings = network.config.get_text_config(), network.get_input_embeddings().weight
    positions = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(positions, "padding_idx", None)  # As in RoBERTa, positions may start after this index.
    position_count = max(getattr(text_config, "max_position_embeddings", 0), 0) or 512
    config = FallbackConfig(
        model_type=files.model_type,
        vocab_size=len(word_embeddings),
        max_sequence_length=position_count if padding_index is None else position_count - padding_index - 1,
        embedding_size=word_embeddings.shape[1],
        hidden_size=text_config.hidden_size,
        layer_count=text_config.num_hidden_layers,
        per_token_output=per_token_output,
        uses_segments=uses_segments,
        pad_token_id=pad_token_id,
        classifier_name=classifier_name,
        network=copy.deepcopy(network),  # Its buffers may be mapped from the file.
        pretrained_tokenizer=hf_tokenizer,
    )
    if per_token_output:  # A missing pooler is never used.
        shapes = {name: weight.shape for name, weight in network.named_parameters() if config.is_head_weight(name)}
        tensors = {name: torch.zeros(shape) for name, shape in shapes.items()} | tensors
    return ParsedCheckpoint(config, tokenizer, lambda: tensors, prompt)


def _build_network(files: CheckpointFiles, mapping_name: str, stored_tensors: Weights) -> tuple[Any, Weights]:
    """Return the network from transformers' mapping `mapping_name`, and its weights that the checkpoint supplied."""
    import transformers

    model_type, classes = files.model_type, getattr(transformers, mapping_name)
    if model_type not in transformers.CONFIG_MAPPING or transformers.CONFIG_MAPPING[model_type] not in classes:
        raise ModelError(
            f"transformers has no sequence classifier for its model_type, {model_type!r}. Choose another model."
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(remove_private_settings(files.config))
    config.update({"use_cache": False, "return_dict": True, "problem_type": None})
    network, loading_info = classes[type(config)].from_pretrained(
        None, config=config, state_dict=dict(stored_tensors), dtype=torch.float32, output_loading_info=True
    )
    loaded_weights = {
        name: weight.detach() for name, weight in network.named_parameters() if name not in loading_info["missing_keys"]
    }
    return network.eval(), loaded_weights


def _reduce_to_one_label(files: CheckpointFiles, network: Any, tensors: Weights) -> str:
    """Reduce the last linear layer to one output, in both `network` and `tensors`, and return its name."""
    base_modules = set(network.base_model.modules())
    *_, (name, layer) = (
        (name, module)
        for name, module in network.named_modules()
        if isinstance(module, nn.Linear) and module not in base_modules
    )
    network.set_submodule(name, nn.Linear(layer.in_features, 1, bias=layer.bias is not None))
    network.config.update({"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}})
    reduce_to_relevance_logit(tensors, name, files.config)
    return name


def _read_tokenizer(files: CheckpointFiles, config: Any, has_new_head: bool) -> tuple[Any, Tokenizer]:
    """Return transformers' tokenizer, and a copy of its backend."""
    from transformers import AutoTokenizer

    hf_tokenizer = AutoTokenizer.from_pretrained(files.directory, config=config, trust_remote_code=False)
    if not hasattr(hf_tokenizer, "backend_tokenizer"):
        raise ModelError(f"its tokeniser, {type(hf_tokenizer).__name__}, has no fast version. Choose another model.")
    tokenizer = Tokenizer.from_str(hf_tokenizer.backend_tokenizer.to_str())
    # Without tokenizer files, transformers builds a tokenizer that has only special tokens.
    if tokenizer.get_vocab_size() <= len(hf_tokenizer.all_special_tokens) + 1:
        raise ModelError("it has no tokenizer.json. Save its tokeniser there.")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    text_config = config.get_text_config()
    if (
        has_new_head and getattr(text_config, "pad_token_id", None) is None
    ):  # A decoder locates its last token by this id.
        hf_tokenizer.pad_token = hf_tokenizer.pad_token or hf_tokenizer.eos_token
        text_config.pad_token_id = hf_tokenizer.pad_token_id
    return hf_tokenizer, tokenizer


def _uses_segments(hf_tokenizer: Any, tokenizer: Tokenizer) -> bool:
    encoding = tokenizer.encode("a", "b")
    if "token_type_ids" not in hf_tokenizer.model_input_names or not any(encoding.type_ids):
        return False
    second_start = encoding.sequence_ids.index(1)
    if encoding.type_ids != [int(index >= second_start) for index in range(len(encoding))]:
        raise ModelError(
            f"its tokeniser, {type(hf_tokenizer).__name__}, has more than two segments. Choose another model."
        )
    return True


def _encode_probe(tokenizer: Tokenizer, prompt: Prompt | None) -> Pair:
    prefix_ids, separator_ids, suffix_ids = SpecialTokens.from_tokenizer(tokenizer)
    texts = prompt.render_parts(*_PROBE_TEXTS) if prompt else _PROBE_TEXTS
    first, *rest = (np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int32) for text in texts)
    if prompt:
        return Pair(first, np.concatenate(rest))
    return Pair(np.concatenate([prefix_ids, first, separator_ids]), np.concatenate([*rest, suffix_ids]))


def _compute_first_output(network: Any, pairs: list[Pair], uses_segments: bool = False) -> Tensor:
    """Return the logits, or the hidden states, of the first of `pairs`."""
    pad_token_id = getattr(network.config.get_text_config(), "pad_token_id", None)
    return network(**build_padded_inputs(PackedBatch(pairs, torch.device("cpu")), pad_token_id, uses_segments))[0][0]


def _find_safe_pad_token_id(network: Any, probe: Pair, uses_segments: bool) -> int | None:
    """Return the padding token id, or None if padding changes the output for `probe`.

    An encoder-decoder also gets None, because it may reject a mixed batch.
    """
    pad_token_id = getattr(network.config.get_text_config(), "pad_token_id", None)
    unpadded = _compute_first_output(network, [probe], uses_segments)
    if pad_token_id is None or network.config.is_encoder_decoder:
        return None
    longer_pair = Pair(probe.query, np.concatenate([probe.document[:1].repeat(9), probe.document]))
    padded = _compute_first_output(network, [probe, longer_pair], uses_segments)[: len(unpadded)]
    return pad_token_id if torch.allclose(padded, unpadded, rtol=1e-4, atol=2e-5) else None


def _convert_logit_score_head(
    files: CheckpointFiles, stored_tensors: Weights, network: Any, classifier_name: str, probe: Pair
) -> Weights:
    """Return a linear head for the log-odds of "yes" against "no": the difference of those tokens' output rows."""
    settings = files.head_modules[0].config
    token_ids = [token for token in (settings["true_token_id"], settings.get("false_token_id")) if token is not None]
    signs = torch.tensor([1.0, -1.0][: len(token_ids)])
    language_model, loaded_weights = _build_network(files, "MODEL_FOR_CAUSAL_LM_MAPPING", stored_tensors)
    weight = (signs @ language_model.get_output_embeddings().weight[token_ids])[None]
    network.get_submodule(classifier_name).weight.copy_(weight)
    expected = signs @ _compute_first_output(language_model, [probe])[-1, token_ids]
    has_all_weights = len(loaded_weights) == len(list(language_model.parameters()))
    if not (has_all_weights and torch.allclose(_compute_first_output(network, [probe]), expected, 1e-3, 1e-3)):
        raise files.build_unsupported_head_error()
    return {f"{classifier_name}.weight": weight}
