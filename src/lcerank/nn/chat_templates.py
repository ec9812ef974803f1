"""Selection of the prompt for a model that runs through transformers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer

from lcerank.errors import ModelError
from lcerank.nn.checkpoint_files import CheckpointFiles
from lcerank.nn.prompts import Prompt, SpecialTokens
from lcerank.storage.artifacts import MANIFEST

_PAIR_ROLES = "query", "document"
_NON_TEMPLATE_OPTIONS = "restore_suffix", "tokenize", "chat_template"


def select_prompt(files: CheckpointFiles, hf_tokenizer: Any, tokenizer: Tokenizer, is_trained: bool) -> Prompt | None:
    """Return a reranker's chat template as sentence-transformers applies it, or a default for an untrained decoder.

    `hf_tokenizer` is transformers' tokenizer. None means that special tokens delimit a pair.
    """
    if not is_trained:
        prefix_ids, _, suffix_ids = SpecialTokens.from_tokenizer(tokenizer, pair=False)
        prefix = tokenizer.decode(prefix_ids.tolist(), skip_special_tokens=False)
        return None if len(suffix_ids) else Prompt(f"{prefix}Query: ", "\nDocument: ", "\nRelevant:")
    _, separator_ids, suffix_ids = SpecialTokens.from_tokenizer(tokenizer)
    # A model that lcerank saved without a template was trained on pairs delimited by special tokens.
    accepts_plain_pairs = bool(len(separator_ids) and len(suffix_ids)) or (files.directory / MANIFEST).exists()
    ignores_template = files.sentence_settings and not files.declares_chat_template
    if accepts_plain_pairs and (ignores_template or not hf_tokenizer.chat_template):
        if files.instruction:
            raise ModelError(
                "it has a default prompt but no chat template, which is not supported. Choose another model."
            )
        return None
    if not hf_tokenizer.chat_template:
        raise _build_prompt_error("it has no chat template, and its tokeniser does not separate two texts")
    overrides = (files.sentence_settings.get("processing_kwargs") or {}).get("chat_template", {})
    options = {key: value for key, value in overrides.items() if key not in _NON_TEMPLATE_OPTIONS}

    def render_chat(roles: Sequence[str], *contents: str) -> str:
        turns = [("system", files.instruction)] * bool(files.instruction) + [*zip(roles, contents, strict=True)]
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return str(hf_tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except TemplateError:
            return ""

    prompt = Prompt.from_renderer(partial(render_chat, _PAIR_ROLES))
    if prompt is None:
        raise _build_prompt_error("its chat template does not render a query and then a document")
    if not files.declares_chat_template and _is_conversation_template(render_chat):
        raise _build_prompt_error("its chat template is a general one for conversations")
    return prompt


def _is_conversation_template(render_chat: Callable[..., str]) -> bool:
    """Return whether the template renders every turn of a dialogue and has no rule for the roles of a pair."""
    contents = [f"lcerankturn{index}" for index in range(6)]
    dialogue = render_chat(["user", "assistant"] * 3, *contents)
    renamed = render_chat(["lcerankfirst", "lceranksecond"], "a", "b").lower()
    renamed = renamed.replace("lcerankfirst", "query").replace("lceranksecond", "document")
    return all(text in dialogue for text in contents) and renamed == render_chat(_PAIR_ROLES, "a", "b").lower()


def _build_prompt_error(cause: str) -> ModelError:
    return ModelError(
        f"{cause}, so the prompt that it was trained with is unknown. Write that prompt (see the model card) to "
        "chat_template.jinja in a local copy of the model, with {{ messages[-2].content }} for the query and "
        "{{ messages[-1].content }} for the document."
    )
