"""Reads labels in any form that `fit` takes, for the commands that need only labels: `eval`, `search` and `mine`."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from lcerank.config.data import ReadOptions
from lcerank.data.corpus import Corpus
from lcerank.data.duplicates import normalize_text
from lcerank.data.inputs import merge_queries, read_example_tables, read_labelled_corpus, read_split_qrels
from lcerank.data.qrels import Qrels
from lcerank.data.queries import Queries, make_query_id, read_queries
from lcerank.data.readers.cells import collect_texts
from lcerank.data.readers.columns import EXAMPLES, QRELS
from lcerank.data.readers.examples import ID_PATTERN
from lcerank.data.readers.named_datasets import is_dataset_name
from lcerank.data.readers.records import Source
from lcerank.data.readers.roles import AmbiguousError
from lcerank.data.readers.summary import open_read_scope, suspend_read_scope
from lcerank.data.run import Run
from lcerank.data.sources import DatasetSources, find_sources, sample_records
from lcerank.errors import InputError
from lcerank.progress import log_message


@dataclass(repr=False)
class LabelData:
    """The qrels of each split that has any, with the queries and corpus that were passed or that the labels contain."""

    splits: dict[str, Qrels]
    queries: Queries
    corpus: Corpus | None

    def get_training_qrels(self) -> Qrels:
        """Return the first split, which is train if there is one."""
        return self.merge_splits([next(iter(self.splits))])

    def get_evaluation_qrels(self, runs: Collection[Run]) -> Qrels:
        """Return the splits for which `runs` have any results, or all if they have none."""
        query_ids = {query_id for run in runs for query_id in run.query_ids}
        covered = [split for split, qrels in self.splits.items() if not query_ids.isdisjoint(qrels)]
        return self.merge_splits(covered or list(self.splits))

    def merge_splits(self, names: list[str]) -> Qrels:
        if len(self.splits) > 1:
            sizes = ", ".join(f"{len(qrels):,} {split}" for split, qrels in self.splits.items())
            log_message(f"The labels have {sizes} queries. Using {' and '.join(names)}.")
        return {query_id: grades for split in names for query_id, grades in self.splits[split].items()}


def read_labels(
    path: str,
    options: ReadOptions,
    *,
    corpus: Source | Corpus | None = None,
    queries: Source | None = None,
    runs: Collection[Run] = (),
    relevance_level: int = 1,
    for_evaluation: bool = False,
) -> LabelData:
    """Read the qrels, table of examples, dataset directory or ir_datasets name at `path`.

    Texts get the ids that `fit` assigns, unless `runs` use other ids for them. With `for_evaluation`, a dataset's
    own corpus is read only if the labels need it.
    """
    with open_read_scope() as summary:
        is_dataset = Path(path).is_dir() or is_dataset_name(path)
        sources = find_sources(path, options) if is_dataset else DatasetSources(labels={"train": path})
        if not sources.labels:
            raise InputError(f"{path} has no labels. Pass qrels, a table, or a directory with qrels/test.tsv.")
        sources.corpus = sources.corpus if corpus is None else corpus
        sources.queries += [
            source for source in sources.labels.values() if is_dataset_name(source) and not for_evaluation
        ]
        sources.queries = sources.queries if queries is None else [queries]
        user_queries, query_splits = merge_queries(sources.queries, options)
        table_corpus: Corpus | None = None
        is_table = _contains_examples(next(iter(sources.labels.values())), options, user_queries, runs, for_evaluation)
        if is_table:
            table_corpus, texts, splits = read_example_tables(sources, options, relevance_level, summary)
            if runs and sources.corpus is None and not _has_run_documents(table_corpus, runs):
                # Read as a corpus, by `index`, the table may take its ids from a column that examples ignore.
                with suppress(InputError), suspend_read_scope():
                    sources.corpus = Corpus.read(path, options)
                    if _has_run_documents(sources.corpus, runs):
                        table_corpus, texts, splits = read_example_tables(sources, options, relevance_level, summary)
        else:
            texts, splits = user_queries, read_split_qrels(sources.labels, query_splits, options)
            if sources.corpus is not None and (corpus is not None or not for_evaluation):
                table_corpus = read_labelled_corpus(sources.corpus, options, summary)
    labels = LabelData({split: qrels for split, qrels in splits.items() if qrels}, texts, table_corpus)
    _adopt_run_query_ids(labels, user_queries, runs)
    if is_table and runs and all(texts.keys().isdisjoint(run.query_ids) for run in runs):
        # Read as queries, by `search`, the table may take its ids from a column such as "id", which examples ignore.
        for source in sources.labels.values():
            with suppress(InputError), suspend_read_scope():
                _adopt_run_query_ids(labels, read_queries(source, options), runs)
    return labels


def _has_run_documents(corpus: Corpus, runs: Collection[Run]) -> bool:
    return any(pc.is_in(run.doc_ids.cast(corpus.ids.type), corpus.ids).true_count for run in runs)


def _contains_examples(
    source: Source, options: ReadOptions, queries: Queries, runs: Collection[Run], for_evaluation: bool
) -> bool:
    """Return whether `source` is a table of examples, and not qrels. Columns such as "query" may hold ids or texts."""
    if is_dataset_name(source) or Path(str(source)).is_fifo():  # A pipe can be read only once.
        return False
    try:
        records = sample_records(source, EXAMPLES, options)
    except AmbiguousError:
        with suppress(InputError):
            sample_records(source, QRELS, options)
            return False
        raise
    except InputError:
        return False
    query_cells, document_cells = (collect_texts([record[role] for record in records]) for role in ("query", "text"))
    if all(map(ID_PATTERN.fullmatch, query_cells)) or not queries.keys().isdisjoint(query_cells):
        return False
    if not for_evaluation:
        return True
    has_ids = any("id" in record and ("grade" in record or record["id"] is record["text"]) for record in records)
    cells = pa.array(document_cells, pa.large_string())
    texts_are_ids = any(pc.is_in(run.doc_ids.cast(cells.type), cells).true_count for run in runs)
    return not (has_ids or texts_are_ids or all(map(ID_PATTERN.fullmatch, document_cells)))


def _adopt_run_query_ids(labels: LabelData, user_queries: Queries, runs: Collection[Run]) -> None:
    """Assign each labelled query the id that `runs` have for it: its text, its hash, or its id in `user_queries`."""
    run_ids = {query_id for run in runs for query_id in run.query_ids}
    ids_by_text = {normalize_text(text): query_id for query_id, text in user_queries.items() if query_id in run_ids}
    for qrels in labels.splits.values() if runs else ():
        for query_id in [query_id for query_id in qrels if query_id not in run_ids]:
            text = labels.queries.get(query_id, query_id)
            candidates = make_query_id(text), text, ids_by_text.get(normalize_text(text))
            run_id = next((candidate for candidate in candidates if candidate in run_ids), None)
            is_table_text = query_id not in user_queries
            if run_id is not None and run_id not in qrels and is_table_text:
                qrels[run_id], labels.queries[run_id] = qrels.pop(query_id), text
