"""The delimiters of a query and a document: the tokenizer's special tokens, or a decoder's prompt."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_QUERY_PLACEHOLDER, _DOCUMENT_PLACEHOLDER = "lcerankquery", "lcerankdocument"


class SpecialTokens(NamedTuple):
    """The token ids that delimit the texts. BERT's are [CLS], [SEP] and [SEP]."""

    prefix_ids: NDArray[np.int32]
    separator_ids: NDArray[np.int32]
    suffix_ids: NDArray[np.int32]

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, pair: bool = True) -> SpecialTokens:
        encoding = tokenizer.encode("a", "b" if pair else None)
        ids, is_special = np.array(encoding.ids, np.int32), np.array(encoding.special_tokens_mask, bool)
        first, last = np.flatnonzero(~is_special)[[0, -1]]
        return cls(ids[:first], ids[first:last][is_special[first:last]], ids[last + 1 :])


class Prompt(NamedTuple):
    prefix: str
    separator: str
    suffix: str
    strip: bool = False  # Whether leading and trailing whitespace is removed from both texts.

    @classmethod
    def from_renderer(cls, render: Callable[[str, str], str]) -> Prompt | None:
        """Return the prompt that `render(query, document)` applies, or None if it alters the texts otherwise."""
        prefix, _, rest = render(_QUERY_PLACEHOLDER, _DOCUMENT_PLACEHOLDER).partition(_QUERY_PLACEHOLDER)
        separator, _, suffix = rest.partition(_DOCUMENT_PLACEHOLDER)
        texts = " A query?\n", "\nA <document>. "
        prompts = (cls(prefix, separator, suffix, strip) for strip in (False, True))
        return next((prompt for prompt in prompts if "".join(prompt.render_parts(*texts)) == render(*texts)), None)

    def render_parts(self, query: str, document: str) -> tuple[str, str, str]:
        """Return the text before the document, the document, and the text after it."""
        if self.strip:
            query, document = query.strip(), document.strip()
        return self.prefix + query + self.separator, document, self.suffix

    def to_json(self) -> dict[str, Any]:
        return {"before": self.prefix, "between": self.separator, "after": self.suffix, "strip": self.strip}

    @property
    def chat_template(self) -> str:
        """The Jinja template for the two messages into which sentence-transformers turns a pair."""
        delimiters = self.prefix, self.separator, self.suffix
        prefix, separator, suffix = (json.dumps(text, ensure_ascii=False) for text in delimiters)
        query, document = (f"messages[{index}].content{' | trim' * self.strip}" for index in (-2, -1))
        return "".join("{{ " + part + " }}" for part in (prefix, query, separator, document, suffix))
