"""A corpus with its queries and qrels, validated and divided into train, dev and test splits."""

from dataclasses import dataclass, field
from typing import Any

from lcerank.config.data import DataConfig
from lcerank.data.corpus import Corpus
from lcerank.data.inputs import DatasetInputs, read_inputs
from lcerank.data.qrels import Qrels
from lcerank.data.queries import Queries
from lcerank.data.readers.records import Source
from lcerank.data.readers.summary import ReadSummary
from lcerank.data.splits import SPLITS, create_missing_splits, remove_split_overlap
from lcerank.errors import InputError


@dataclass(repr=False)
class Dataset:
    """No split is empty, no query text is in two splits, and every labelled query has a text.

    `notes` reports the filtering and splitting that ensured this, and `summary` what was read from each input.
    `leaked_query_ids` were removed from train or dev because a later split has the same query text.
    `has_generated_labels` is true if a model generated the test qrels.
    """

    corpus: Corpus
    queries: Queries
    train: Qrels
    dev: Qrels
    test: Qrels
    notes: list[str] = field(default_factory=list)
    leaked_query_ids: list[str] = field(default_factory=list)
    relevance_level: int = 1
    has_generated_labels: bool = False
    summary: ReadSummary = field(default_factory=ReadSummary)

    @classmethod
    def read(
        cls,
        data: Source | Corpus | None = None,
        *,
        seed: int = 0,
        relevance_level: int = 1,
        **settings: Any,
    ) -> Dataset:
        """Read and split `data`: a directory, an ir_datasets name or one table.

        `settings` are those of `DataConfig`: the inputs `corpus`, `queries`, `qrels`, `dev_qrels` and `test_qrels`,
        each of which replaces the one in `data`, and reading options such as `columns` and `grade_map`.
        """
        inputs = read_inputs(data, DataConfig().replace(**settings), relevance_level, require_labels=True)
        return split_dataset(inputs, seed, relevance_level)

    @property
    def relevant_train(self) -> Qrels:
        """The training qrels, with 0 for each grade below `relevance_level`."""
        if self.relevance_level == 1:
            return self.train
        return {
            query_id: {doc_id: grade * (grade >= self.relevance_level) for doc_id, grade in grades.items()}
            for query_id, grades in self.train.items()
        }

    def __repr__(self) -> str:
        sizes = f"{len(self.train):,} train, {len(self.dev):,} dev and {len(self.test):,} test queries"
        return f"Dataset({len(self.corpus):,} documents; {sizes})"


def split_dataset(inputs: DatasetInputs, seed: int = 0, relevance_level: int = 1) -> Dataset:
    """Validate the qrels of `inputs` against its queries and corpus, and create any missing splits."""
    corpus, queries = inputs.corpus.match_qrels_granularity(*inputs.splits.values()), inputs.queries
    splits: dict[str, Qrels] = {split: {} for split in SPLITS}
    notes = list(inputs.notes)
    for split, qrels in inputs.splits.items():
        source_name = inputs.label_paths.get(split, f"The {split} labels")
        splits[split] = _drop_queries_without_text(qrels, queries, source_name, notes)
        _check_documents(splits[split], corpus, relevance_level, source_name, notes)
    original_ids = {split: list(qrels) for split, qrels in splits.items()}
    notes += remove_split_overlap(splits, queries)
    leaked = [query_id for split, ids in original_ids.items() for query_id in ids if query_id not in splits[split]]
    notes += create_missing_splits(splits, queries, seed, relevance_level)
    grades = {grade for query_grades in splits["train"].values() for grade in query_grades.values()}
    if len(grades) > 1 and min(grades) >= relevance_level:
        notes.append(
            f"The training grades are {min(grades)} to {max(grades)}, so every judged pair counts as relevant. "
            f"If grade {min(grades)} means irrelevant, raise --relevance-level."
        )
    train, dev, test = (splits[split] for split in SPLITS)
    return Dataset(
        corpus, queries, train, dev, test, notes, leaked, relevance_level, inputs.has_generated_labels, inputs.summary
    )


def _drop_queries_without_text(qrels: Qrels, queries: Queries, source_name: str, notes: list[str]) -> Qrels:
    missing_ids = [query_id for query_id in qrels if not queries.get(query_id, "").strip()]
    if missing_ids:
        message = (
            f"{source_name}: {len(missing_ids):,} of {len(qrels):,} labelled queries are missing from the queries or "
            f"empty, for example {missing_ids[0]!r}."
        )
        if len(missing_ids) == len(qrels):
            example = f" The queries have ids such as {next(iter(queries))!r}." if queries else ""
            raise InputError(f"{message}{example} Use the queries that match these qrels.")
        notes.append(f"{message} They are excluded.")
    return {query_id: grades for query_id, grades in qrels.items() if queries.get(query_id, "").strip()}


def _check_documents(qrels: Qrels, corpus: Corpus, relevance_level: int, source_name: str, notes: list[str]) -> None:
    relevant_ids = list({doc: None for grades in qrels.values() for doc in grades if grades[doc] >= relevance_level})
    if not relevant_ids:
        max_grade = max(max(grades.values()) for grades in qrels.values())
        raise InputError(
            f"{source_name}: no document has a grade of {relevance_level} or more; the highest is {max_grade}. "
            "Check the labels and --relevance-level."
        )
    missing_ids = corpus.find_missing_parent_ids(relevant_ids)
    if missing_ids:
        message = (
            f"{source_name}: {len(missing_ids):,} of {len(relevant_ids):,} relevant documents are not in the corpus, "
            f"for example {missing_ids[0]!r}."
        )
        if len(missing_ids) == len(relevant_ids):
            example = corpus.parent_ids[0].as_py()
            raise InputError(f"{message} Its ids look like {example!r}. Use the corpus that matches these qrels.")
        notes.append(f"{message} Evaluation counts them as not retrieved.")
