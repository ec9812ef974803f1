"""Train, dev and test splits with disjoint query texts."""

from lcerank.data.duplicates import normalize_text
from lcerank.data.qrels import Qrels
from lcerank.data.queries import Queries, sample_queries
from lcerank.errors import InputError

SPLITS = ("train", "dev", "test")

# The fraction of distinct query texts, and a maximum beyond which more queries would only slow the evaluation.
_HELD_OUT_SIZES = {"test": (0.2, 2000), "dev": (0.15, 1000)}


def remove_split_overlap(splits: dict[str, Qrels], queries: Queries) -> list[str]:
    """Remove from `splits` each query whose text is also in a later split, and return notes on the removals."""
    notes = []
    for split, later_split in ("dev", "test"), ("train", "test"), ("train", "dev"):
        if not (later_texts := {normalize_text(queries[query_id]) for query_id in splits[later_split]}):
            continue
        shared_ids = [query_id for query_id in splits[split] if normalize_text(queries[query_id]) in later_texts]
        if split == "train" and shared_ids and len(shared_ids) == len(splits[split]):
            raise InputError(
                f"Every training query is also a {later_split} query, for example {shared_ids[0]!r}. "
                f"Use other {later_split} qrels, or omit them to create a {later_split} split automatically."
            )
        if shared_ids:
            notes.append(
                f"{len(shared_ids):,} of {len(splits[split]):,} {split} queries also appear in {later_split}, for "
                f"example {shared_ids[0]!r} ({queries[shared_ids[0]][:80]!r}). They are excluded from {split}."
            )
        for query_id in shared_ids:
            del splits[split][query_id]
    return notes


def create_missing_splits(splits: dict[str, Qrels], queries: Queries, seed: int, relevance_level: int) -> list[str]:
    """Fill the empty `splits` by partitioning the first non-empty one, and return notes on the result."""
    missing_splits = [split for split in SPLITS if not splits[split]]
    if not missing_splits:
        return []
    source_split = next(split for split in SPLITS if splits[split])
    qrels = splits[source_split]
    usable_ids = [query_id for query_id, grades in qrels.items() if max(grades.values()) >= relevance_level]
    texts = {query_id: normalize_text(queries[query_id]) for query_id in usable_ids}
    # `~seed` keeps this order independent of the evaluation sample, whose query ids may equal these texts.
    shuffled_texts = sample_queries(texts.values(), None, ~seed)
    new_splits = [*missing_splits, source_split]
    held_out_splits = [split for split in _HELD_OUT_SIZES if split in new_splits]
    if len(shuffled_texts) <= len(held_out_splits):
        raise InputError(
            f"Too few distinct queries have a relevant document ({len(shuffled_texts)}) to create train, dev and test "
            "splits. Label more queries: a few hundred are recommended."
        )
    split_by_text: dict[str, str] = {}
    for split in held_out_splits:
        fraction, max_size = _HELD_OUT_SIZES[split]
        size = min(max(1, round(fraction * len(shuffled_texts))), max_size)
        split_by_text |= dict.fromkeys(shuffled_texts[len(split_by_text) : len(split_by_text) + size], split)
    splits[source_split] = {}
    for query_id, text in texts.items():
        splits[split_by_text.get(text, "train")][query_id] = qrels[query_id]
    sizes = ", ".join(f"{len(splits[split]):,} {split}" for split in SPLITS if split in new_splits)
    source_label = "labelled" if missing_splits == ["dev", "test"] else source_split
    notes = [
        f"No {' or '.join(missing_splits)} split was given, so the {source_label} queries were divided by their text: "
        f"{sizes}."
    ]
    if source_split == "test":
        notes.append("Test metrics cover only part of the test split: do not compare them with published ones.")
    if len(texts) < len(qrels):
        example_id = next(query_id for query_id in qrels if query_id not in texts)
        notes.append(
            f"{len(qrels) - len(texts):,} of {len(qrels):,} {source_split} queries have no grade of "
            f"{relevance_level} or more, for example {example_id!r}. They are excluded."
        )
    return notes
