"""Conversion of (query, document) pairs to model input: field layout, truncation and windows."""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lcerank.data import Corpus
from lcerank.data.readers.token_ids import TokenIds
from lcerank.errors import InputError
from lcerank.nn.batch import Pair
from lcerank.nn.checkpoint import ModelMetadata
from lcerank.nn.documents import get_body_field
from lcerank.nn.prompts import Prompt, SpecialTokens
from lcerank.nn.text_encoding import (
    EncodedText,
    TextTokenizer,
    TokenIdArray,
    TruncatedText,
    TruncatingTokenizer,
    require_string,
    truncate_to_scan_limit,
)
from lcerank.parallel import map_parallel

MAX_WINDOWED_TOKENS = 20_000

# A plain document, or its non-empty fields: the last is the body, and the others form a title that each window repeats.
DocumentText = str | tuple[str, ...]


class _EncodedPair(NamedTuple):
    query_ids: TokenIdArray  # With all special or prompt tokens that precede the document.
    title_ids: TokenIdArray
    body_ids: TokenIdArray
    suffix_ids: TokenIdArray
    is_truncated: bool  # Whether encoding truncated the query or a field.

    @property
    def token_count(self) -> int:
        return len(self.query_ids) + len(self.title_ids) + len(self.body_ids) + len(self.suffix_ids)


class PairTokenizer:
    """Encodes pairs. In a pair over `max_length`, the query may keep at least half of the text tokens."""

    def __init__(self, metadata: ModelMetadata) -> None:
        tokenizer, input_format, prompt = metadata.tokenizer, metadata.input_format, metadata.prompt
        template = "".join(prompt.render_parts("", "")) if prompt else ""
        self.tokenizer = tokenizer
        self._text_tokenizer = TextTokenizer(tokenizer, metadata.config.splits_on_spaces, template)
        self._field_names = input_format.fields
        self._is_windowed = input_format.windows == "max"
        self._vocab_size, self._max_length, self._prompt = metadata.config.vocab_size, input_format.max_length, prompt
        self._pair_special_tokens = SpecialTokens.from_tokenizer(tokenizer)
        self._single_special_tokens = SpecialTokens.from_tokenizer(tokenizer, pair=False)
        has_separator = input_format.separator == "token"
        self._field_separator_ids = (
            self._pair_special_tokens.suffix_ids[-1:] if has_separator else np.empty(0, np.int32)
        )
        fixed_ids = self._text_tokenizer.encode_template([template])[:1] if prompt else self._pair_special_tokens
        self._max_text_tokens = input_format.max_length - sum(map(len, fixed_ids))  # Query plus document.
        if self._max_text_tokens < 4:
            raise InputError(
                f"max_length={input_format.max_length} is too small for the prompt of {metadata.name}. "
                f"Use {input_format.max_length - self._max_text_tokens + 64} or more."
            )
        self._max_document_tokens = MAX_WINDOWED_TOKENS if self._is_windowed else input_format.max_length
        self._query_tokenizer = self._document_tokenizer = TruncatingTokenizer(
            self._text_tokenizer, input_format.max_length
        )
        if self._is_windowed:
            self._document_tokenizer = TruncatingTokenizer(self._text_tokenizer, MAX_WINDOWED_TOKENS)

    def read_documents(self, corpus: Corpus, rows: ArrayLike) -> list[DocumentText]:
        """Return the model's input fields for `rows`. `corpus` must have the body field; the others are optional."""
        if get_body_field(self._field_names) not in corpus.fields:
            raise InputError(
                f"The corpus lacks the model's required field {get_body_field(self._field_names)!r}; available fields: "
                f"{', '.join(corpus.fields)}. Add the field."
            )
        columns = [corpus.get_texts(rows, [field]) for field in self._field_names if field in corpus.fields]
        return [self._join_field_texts(field_texts) for field_texts in zip(*columns, strict=True)]

    def join_fields(self, document: Mapping[str, str]) -> DocumentText:
        """Return the model's fields of `document`, which comes from `parse_document`."""
        return self._join_field_texts([document.get(field, "") for field in self._field_names])

    def clear_cache(self) -> None:
        self._query_tokenizer.clear()
        self._document_tokenizer.clear()

    def encode_windows(self, texts: Sequence[tuple[str, DocumentText]], threads: int | None = None) -> list[list[Pair]]:
        """Return, for each (query, document), the pairs to score: one, unless the input format has windows."""
        return [self._split_windows(pair) for pair in self._encode_pair_parts(texts, threads)]

    def encode_pairs(self, texts: Sequence[tuple[str, DocumentText]], threads: int | None = None) -> list[Pair]:
        """Return the first window of each (query, document)."""
        return [windows[0] for windows in self.encode_windows(texts, threads)]

    def encode_single_texts(self, texts: Sequence[str], threads: int | None = None, prefix: str = "") -> list[Pair]:
        """Return each text as `[CLS] prefix text [SEP]` in the first segment. `prefix` may contain special tokens."""
        prefix_ids, _, suffix_ids = self._single_special_tokens
        max_tokens = self._max_length - len(prefix_ids) - len(suffix_ids)
        if prefix and self._text_tokenizer.has_special_token(prefix):
            truncated_texts = (self._text_tokenizer.truncate_text(text, max_tokens).text for text in texts)
            encoded = [self._text_tokenizer.encode_template([prefix, text])[0] for text in truncated_texts]
        else:
            prefixed = [prefix + truncate_to_scan_limit(text, self._max_length) for text in texts] if prefix else texts
            encoded = [text.ids for text in self._encode_texts(self._query_tokenizer, prefixed, threads)]
        return [Pair(np.concatenate([prefix_ids, ids[:max_tokens], suffix_ids]), ids[:0]) for ids in encoded]

    def compute_truncation_mask(
        self, texts: Sequence[tuple[str, DocumentText]], threads: int | None = None
    ) -> list[bool]:
        """Return, for each (query, document), whether encoding drops any token of either text."""
        return [
            pair.is_truncated
            or len(self._truncate_title(pair)) < len(pair.title_ids)
            or (not self._is_windowed and pair.token_count > self._max_length)
            for pair in self._encode_pair_parts(texts, threads)
        ]

    def truncate_document(self, query: str, text: str, max_tokens: int | None = None, keep_end: bool = False) -> str:
        """Return the start of `text` (the end with `keep_end`), limited to `max_tokens` and to the model's input."""
        (encoded_query,) = self._query_tokenizer.encode([query], 1)
        document_limit = self._max_text_tokens - min(len(encoded_query.ids), self._max_text_tokens // 2)
        document_limit = MAX_WINDOWED_TOKENS if self._is_windowed else document_limit
        if not keep_end and (max_tokens or document_limit) >= document_limit:
            return text
        return self._text_tokenizer.truncate_text(
            text, min(max_tokens or document_limit, document_limit), keep_end
        ).text

    def _join_field_texts(self, field_texts: Sequence[str]) -> DocumentText:
        *titles, body = [text for text in field_texts if text] or [""]
        if not titles:
            return body
        *titles, body = (truncate_to_scan_limit(text, self._max_document_tokens) for text in (*titles, body))
        if len(self._field_separator_ids):
            return f"{titles[0]} ", *(f" {title} " for title in titles[1:]), f" {body}"
        return (" ".join(titles), f" {body}") if self._is_windowed else " ".join([*titles, body])

    def _encode_pair_parts(self, texts: Sequence[tuple[str, DocumentText]], threads: int | None) -> list[_EncodedPair]:
        # Without special tokens, an empty pair would encode to zero tokens.
        empty_query = " " if self._max_text_tokens == self._max_length else ""
        queries = [empty_query if require_string(query) == document == "" else query for query, document in texts]
        documents = [document if isinstance(document, tuple) else (document,) for _, document in texts]
        if self._prompt:
            if any(isinstance(query, TokenIds) for query in queries):
                raise InputError(
                    "Token ids are not supported for a model with a prompt. Pass the training data as text."
                )
            unique_queries = {id(query): query for query in queries}
            truncated_queries = {
                key: self._text_tokenizer.truncate_text(query, self._max_text_tokens)
                for key, query in unique_queries.items()
            }
            inputs = [(truncated_queries[id(query)], fields) for query, fields in zip(queries, documents, strict=True)]
            return map_parallel(partial(self._encode_with_prompt, self._prompt), inputs, threads)
        encoded_queries = self._encode_texts(self._query_tokenizer, queries, threads)
        encoded_fields = iter(self._encode_texts(self._document_tokenizer, list(itertools.chain(*documents)), threads))
        return [
            self._add_special_tokens(query, [next(encoded_fields) for _ in fields])
            for query, fields in zip(encoded_queries, documents, strict=True)
        ]

    def _encode_texts(
        self, tokenizer: TruncatingTokenizer, texts: Sequence[str], threads: int | None
    ) -> list[EncodedText]:
        encoded = iter(tokenizer.encode([text for text in texts if not isinstance(text, TokenIds)], threads))
        return [self._parse_token_ids(text.ids) if isinstance(text, TokenIds) else next(encoded) for text in texts]

    def _parse_token_ids(self, ids: TokenIdArray) -> EncodedText:
        if len(ids) and not 0 <= ids.min() <= ids.max() < self._vocab_size:
            raise InputError(
                f"Token ids must be in [0, {self._vocab_size:,}); got {ids.min()} to {ids.max()}. "
                "The file was tokenised for another model: pass that model as --model."
            )
        return EncodedText(ids[: self._max_document_tokens], len(ids) > self._max_document_tokens)

    def _compute_query_limit(self, is_query_too_long: bool, document_length: int) -> int:
        """Return the query's token limit. With `is_query_too_long` to fit even alone, it ignores `document_length`."""
        return max(self._max_text_tokens // 2, 0 if is_query_too_long else self._max_text_tokens - document_length)

    def _add_special_tokens(self, query: EncodedText, fields: list[EncodedText]) -> _EncodedPair:
        prefix_ids, separator_ids, suffix_ids = self._pair_special_tokens
        *titles, (body_ids, is_truncated) = fields
        title_parts = [ids for title in titles for ids in (title.ids, self._field_separator_ids)]
        title_ids = np.concatenate(title_parts) if titles else body_ids[:0]
        query_limit = self._compute_query_limit(len(query.ids) > self._max_text_tokens, len(title_ids) + len(body_ids))
        is_truncated |= query.is_truncated or len(query.ids) > query_limit or any(text.is_truncated for text in titles)
        query_ids = np.concatenate([prefix_ids, query.ids[:query_limit], separator_ids])
        return _EncodedPair(query_ids, title_ids, body_ids, suffix_ids, is_truncated)

    def _encode_with_prompt(self, prompt: Prompt, texts: tuple[TruncatedText, tuple[str, ...]]) -> _EncodedPair:
        """Tokenise `prompt` and `texts` together, because a token such as "?\\n" may span their boundary."""
        query, (*titles, body) = texts
        fields = [self._text_tokenizer.truncate_text(title, self._max_text_tokens) for title in titles]
        fields.append(self._text_tokenizer.truncate_text(body, self._max_document_tokens))
        separator = "".join(self.tokenizer.id_to_token(token_id) or "" for token_id in self._field_separator_ids)

        def encode_pair(query: TruncatedText) -> _EncodedPair:
            document = [part for field in fields for part in (separator, field.text)][1:]
            query_text = query.text
            if prompt.strip:
                query_text, document[0] = query_text.strip(), document[0].lstrip()
                document[-1] = document[-1].rstrip()
            parts = [prompt.prefix, query_text, prompt.separator, *document, prompt.suffix]
            ids, end_offsets = self._text_tokenizer.encode_template(parts)
            title_start = len(prompt.prefix + query_text + prompt.separator)
            suffix_start = title_start + sum(map(len, document))
            boundaries = title_start, suffix_start - len(document[-1]), suffix_start
            query_ids, title_ids, body_ids, suffix_ids = np.split(
                ids, np.searchsorted(end_offsets, boundaries, "right")
            )
            is_truncated = any(text.is_truncated for text in (query, *fields))
            return _EncodedPair(query_ids, title_ids, body_ids, suffix_ids, is_truncated)

        query_limit = self._compute_query_limit(query.is_truncated, sum(field.token_count for field in fields))
        pair = encode_pair(query)
        if query.token_count <= query_limit or (not query.is_truncated and pair.token_count <= self._max_length):
            return pair
        return encode_pair(self._text_tokenizer.truncate_text(query.text, query_limit))

    def _truncate_title(self, pair: _EncodedPair) -> TokenIdArray:
        """Truncate the title. With windows it keeps a quarter of the document tokens, or more if the body is short."""
        document_limit = max(self._max_length - len(pair.query_ids) - len(pair.suffix_ids), 0)
        windowed_limit = max(document_limit - len(pair.body_ids), document_limit // 4)
        return pair.title_ids[: windowed_limit if self._is_windowed else document_limit]

    def _split_windows(self, pair: _EncodedPair) -> list[Pair]:
        query_ids, title_ids, body_ids, suffix_ids, _ = pair
        if pair.token_count <= self._max_length:
            return [Pair(query_ids, np.concatenate([title_ids, body_ids, suffix_ids]))]
        title_ids = self._truncate_title(pair)
        window_length = max(self._max_length - len(query_ids) - len(title_ids) - len(suffix_ids), 0)
        last_start = max(len(body_ids) - window_length, 0) if self._is_windowed else 0
        # Windows overlap by a quarter, and the last one ends where the body does.
        starts = [*range(0, last_start, max(window_length * 3 // 4, 1)), last_start]
        windows = (body_ids[start : start + window_length] for start in starts)
        return [Pair(query_ids, np.concatenate([title_ids, window, suffix_ids])) for window in windows]
