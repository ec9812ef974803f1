"""Each training query's pools of positives and negatives, and the groups sampled from them."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lcerank.config.data import Columns, ReadOptions
from lcerank.config.recipe import Recipe
from lcerank.data.arrow_files import map_table, write_table
from lcerank.data.corpus import Corpus
from lcerank.data.duplicates import compute_text_hashes, normalize_text
from lcerank.data.ragged import RaggedArray, find_unique_rows
from lcerank.data.readers.examples import Examples
from lcerank.data.readers.grades import Judgments
from lcerank.data.readers.records import Record, Source, is_path
from lcerank.data.readers.token_ids import TokenIds
from lcerank.errors import InputError
from lcerank.progress import log_message
from lcerank.storage.artifacts import StrPath, read_manifest, write_artifact, write_file

VERSION = 1

_POOLS_FILE_NAME = "pools.arrow"
_RANK_OFFSET = 5  # With this offset, the top 10 of 100 negatives have a third of the probability mass.

_QueryPools = tuple[str, str, list[int], list[int]]  # A query's id, text, positive rows and negative rows.


@dataclass(eq=False, repr=False)
class Groups:
    """`positives[i]` and `negatives[i]` are rows of `corpus` for query i; neither is empty.

    `counts` has the numbers of input queries, of usable queries, and of excluded queries by reason.
    """

    corpus: Corpus
    query_ids: list[str]
    queries: list[str]
    positives: RaggedArray
    negatives: RaggedArray
    counts: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.positives, self.negatives = RaggedArray.from_lists(self.positives), RaggedArray.from_lists(self.negatives)

    @property
    def fingerprint(self) -> str:
        """A hash of all the data that `sample_groups` depends on."""
        hasher = hashlib.sha256(json.dumps([self.corpus.fingerprint, self.queries]).encode())
        for pools in self.positives, self.negatives:
            hasher.update(pools.offsets.data)
            hasher.update(pools.rows.data)
        return hasher.hexdigest()

    def __len__(self) -> int:
        return len(self.queries)

    def __repr__(self) -> str:
        return f"Groups({len(self):,} queries)"

    def sample_groups(
        self, seed: int, start: int, count: int, size: int, sampling: str = "uniform"
    ) -> list[tuple[str, np.ndarray]]:
        """Return `count` groups from index `start` of an infinite stream that has each query once per epoch.

        A group is the query's text and its rows: one positive, then up to `size - 1` negatives. It depends only on
        `seed` and its index, so any process can sample any part of the stream. With "ranked" `sampling`, higher-ranked
        negatives have a higher probability.
        """
        seed %= 1 << 64
        groups = []
        for sample_index in range(start, start + count):
            epoch, index = divmod(sample_index, len(self))
            query_index = _compute_epoch_order(seed, epoch, len(self))[index]
            rng = np.random.default_rng([1, sample_index, seed])
            positive = rng.choice(self.positives[query_index], 1)
            pool = self.negatives[query_index]
            probabilities = _compute_rank_probabilities(len(pool)) if sampling == "ranked" else None
            negatives = rng.choice(pool, min(size - 1, len(pool)), replace=False, p=probabilities)
            groups.append((self.queries[query_index], np.concatenate([positive, negatives])))
        return groups

    def sample_for_recipe(self, recipe: Recipe, start: int, count: int) -> list[tuple[str, np.ndarray]]:
        """Return `count` of the groups that `recipe` trains on, in training order, from index `start`."""
        return self.sample_groups(recipe.seed, start, count, recipe.group_size, recipe.sampling)

    @classmethod
    def read(
        cls, source: Source, columns: Columns | None = None, relevance_level: int = 1, **read_options: Any
    ) -> Groups:
        """Read a saved directory, or a table of queries with positive and negative texts or token ids."""
        if is_path(source) and (directory := Path(str(source))).is_dir():
            return cls._load(directory)
        options = ReadOptions.convert(columns, **read_options)
        return cls._from_examples(Examples(source, options, relevance_level), relevance_level)

    def save(self, directory: StrPath, overwrite: bool = False) -> None:
        """Save the pools and the documents that they reference, so that training needs no other input."""
        used_rows = find_unique_rows(np.concatenate([self.positives.rows, self.negatives.rows]), len(self.corpus))
        new_rows = np.zeros(len(self.corpus), np.int32)
        new_rows[used_rows] = np.arange(len(used_rows))
        table = pa.table(
            {
                "id": pa.array(self.query_ids, pa.large_string()),
                "query": pa.array(self.queries, pa.large_string()),
                "positives": _convert_to_list_array(self.positives, new_rows),
                "negatives": _convert_to_list_array(self.negatives, new_rows),
            }
        )
        with write_artifact(directory, "groups", VERSION, {"counts": self.counts}, overwrite) as staging_directory:
            self.corpus.take(used_rows).save(staging_directory / "corpus")
            write_table(staging_directory / _POOLS_FILE_NAME, table)

    def write_jsonl(self, path: StrPath, overwrite: bool = False) -> None:
        """Write the pools as query/pos/neg JSON Lines, each document as its title and text."""
        if self.corpus.is_tokenized:
            raise InputError("These groups contain token ids and no text. Save them as a directory instead.")
        get_texts = self.corpus.get_texts
        with write_file(path, overwrite) as stream:
            for query, positives, negatives in zip(self.queries, self.positives, self.negatives, strict=True):
                record = {"query": query, "pos": get_texts(positives), "neg": get_texts(negatives)}
                stream.write(json.dumps(record, ensure_ascii=False) + "\n")

    @classmethod
    def _load(cls, directory: Path) -> Groups:
        counts = read_manifest(directory, "groups", VERSION)["counts"]
        table, corpus = map_table(directory / _POOLS_FILE_NAME), Corpus.read(directory / "corpus")
        ids, queries = table["id"].to_pylist(), table["query"].to_pylist()
        positives, negatives = (_convert_from_list_array(table[name]) for name in ("positives", "negatives"))
        queries = list(map(TokenIds, queries)) if corpus.is_tokenized else queries
        return cls(corpus, ids, queries, positives, negatives, counts)

    @classmethod
    def _from_examples(cls, examples: Examples, relevance_level: int) -> Groups:
        # Rows with the same normalized query share their pools, so no row's negative can be another's positive.
        pools: dict[str, _QueryPools] = {}
        source_name = examples.records.name
        corpus = Corpus.from_records(_read_documents(examples, relevance_level, pools), source_name)
        corpus.is_tokenized = isinstance(next(iter(pools.values()))[1], TokenIds)
        if not corpus.is_tokenized:
            examples.require_texts()
        keys = compute_text_hashes(corpus, np.arange(len(corpus)))
        usable_pools: list[tuple[Any, ...]] = []
        counts = dict.fromkeys(("no_positive", "no_negative", "false_negatives"), 0)
        for query_id, query, *row_lists in pools.values():
            positives, candidates = (np.fromiter(dict.fromkeys(rows), np.int32) for rows in row_lists)
            negatives = candidates[~np.isin(keys[candidates], [*keys[positives], hash(normalize_text(query))])]
            counts["false_negatives"] += len(candidates) - len(negatives)
            if len(positives) and len(negatives):
                usable_pools.append((query_id, query, positives, negatives))
            else:
                counts["no_negative" if len(positives) else "no_positive"] += 1
        ids, queries, positive_rows, negative_rows = ([fields[index] for fields in usable_pools] for index in range(4))
        groups = cls(corpus, ids, queries, RaggedArray.from_lists(positive_rows), RaggedArray.from_lists(negative_rows))
        groups.counts = {"queries": len(pools), "kept": len(groups), **counts}
        if not groups:
            remedy = "Each query needs a positive and a negative; `lcerank fit` can mine the negatives."
            raise InputError(f"{source_name}: {groups.format_summary()} {remedy}")
        if any(counts.values()):
            log_message(f"{source_name}: {groups.format_summary()}")
        return groups

    def format_summary(self) -> str:
        """Format `counts` as a message."""
        reasons = {
            "no_text": "with no text",
            "no_positive": "with no positive",
            "no_results": "with no results in the run",
            "not_retrieved": "whose positives were not retrieved",
            "no_negative": "with no negative",
        }
        exclusions = [f"{self.counts[key]:,} {reason}" for key, reason in reasons.items() if self.counts.get(key)]
        message = f"{len(self):,} of {self.counts.get('queries', len(self)):,} queries have training groups."
        if exclusions:
            message += f" Excluded: {', '.join(exclusions)}."
        if duplicate_count := self.counts.get("false_negatives"):
            message += f" Candidates dropped as duplicates of a positive or of the query: {duplicate_count:,}."
        return message


def _read_documents(examples: Examples, relevance_level: int, pools: dict[str, _QueryPools]) -> Iterator[Record]:
    """Yield each distinct document of `examples`, and fill `pools`. Rows of the dev and test splits are skipped."""
    row_by_hash: dict[int, int] = {}
    text_types: set[bool] = set()
    judgments: Judgments[int] = Judgments()
    for example in examples:
        texts = example.query, *(document.text for document in example.documents)
        text_types |= {isinstance(text, TokenIds) for text in texts}
        if len(text_types) > 1:
            raise examples.records.create_error("token ids are mixed with texts. Use only one of the two.")
        if example.split in ("dev", "test"):
            continue
        query_key = normalize_text(example.query)
        empty_pools: _QueryPools = (example.query_id or str(len(pools) + 1), example.query, [], [])
        negatives = pools.setdefault(query_key, empty_pools)[3]
        for document in example.documents:
            if not document.grades:
                continue
            if (key := hash((document.title, document.text))) not in row_by_hash:
                row_by_hash[key] = len(row_by_hash)
                yield document.make_record(str(row_by_hash[key]))
            if document.is_listed_negative:
                negatives.append(row_by_hash[key])
            else:
                for grade in document.grades:
                    judgments.add_grade(query_key, row_by_hash[key], grade, examples.records.line_number)
    judgments.merge_repeats(examples.records.summary)
    for query_key, grades in judgments.qrels.items():
        _, _, positives, negatives = pools[query_key]
        positives += [row for row in grades if grades[row] >= relevance_level]
        negatives[:0] = [row for row in grades if grades[row] < relevance_level]


@lru_cache(maxsize=2)
def _compute_epoch_order(seed: int, epoch: int, query_count: int) -> np.ndarray:
    return np.random.default_rng([0, epoch, seed]).permutation(query_count)


def _compute_rank_probabilities(size: int) -> np.ndarray:
    weights = 1 / (_RANK_OFFSET + np.arange(1, size + 1))
    return weights / weights.sum()


def _convert_to_list_array(pools: RaggedArray, new_rows: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(pools.offsets, new_rows[pools.rows])


def _convert_from_list_array(column: pa.ChunkedArray) -> RaggedArray:
    (lists,) = column.chunks
    return RaggedArray(lists.offsets.to_numpy(), lists.values.to_numpy())
