"""Detection of empty and duplicate documents, in one pass over the corpus."""

import string
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from lcerank.data import Corpus
from lcerank.workflows.check.diagnostic import DataDiagnostic, format_example

_LOWERCASE_TABLE = bytes(range(256)).lower()
_WHITESPACE = string.whitespace.encode()
_ROW_BATCH_SIZE = 4096


def find_empty_and_duplicate_documents(corpus: Corpus) -> Iterator[DataDiagnostic]:
    total = len(corpus)
    keys = np.concatenate([_hash_texts(batch) for batch in corpus.table.to_batches(_ROW_BATCH_SIZE)])
    is_empty = keys == xxh3_64_intdigest(b"")
    if count := int(is_empty.sum()):
        yield DataDiagnostic(
            "empty_documents",
            count,
            total,
            f"{count:,} of {total:,} documents have no title and no text.",
            f"document {corpus.ids[is_empty.argmax()].as_py()!r}",
            "Check which field contains their text, or remove them.",
            warning=count > 0.01 * total,
        )
    sorted_keys = np.sort(keys[~is_empty])
    duplicate_keys = sorted_keys[1:][sorted_keys[1:] == sorted_keys[:-1]]
    if len(duplicate_keys):
        distinct_keys, counts = np.unique(duplicate_keys, return_counts=True)
        rows = np.flatnonzero(keys == distinct_keys[counts.argmax()])[:2]
        first_id, second_id = corpus.ids.take(rows).to_pylist()
        yield DataDiagnostic(
            "duplicate_documents",
            len(duplicate_keys),
            total,
            f"{len(duplicate_keys):,} of {total:,} documents are duplicates of another document.",
            f"{first_id!r} and {format_example(second_id, corpus.get_texts(rows)[1])}",
            "A duplicate of a positive is never a training negative, but evaluation counts it as not relevant. "
            "Deduplicate the corpus, or label the duplicates too.",
            warning=len(duplicate_keys) > 0.05 * total,
        )


def _hash_texts(batch: pa.RecordBatch) -> np.ndarray:
    """Hash each text in `batch`, ignoring ASCII whitespace and case. The title is hashed only if the text is empty.

    `compute_text_hashes`, which mining uses, also normalizes Unicode: too slow for millions of documents.
    """
    texts = batch["text"]
    if "title" in batch.schema.names:
        texts = pc.if_else(pc.equal(texts, ""), batch["title"], texts)
    encoded_texts = texts.cast(pa.large_binary()).to_numpy(zero_copy_only=False)
    return np.array(
        [xxh3_64_intdigest(text.translate(_LOWERCASE_TABLE, _WHITESPACE)) for text in encoded_texts], np.uint64
    )
