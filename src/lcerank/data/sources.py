"""Discovery of a dataset's inputs in a directory, an ir_datasets name, one table, or a corpus without qrels."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from lcerank.config.data import ReadOptions
from lcerank.data.corpus import Corpus
from lcerank.data.readers import directories, named_datasets
from lcerank.data.readers.column_names import SPLIT_BY_ALIAS
from lcerank.data.readers.columns import DOCUMENTS, EXAMPLES, ColumnSchema
from lcerank.data.readers.records import Records, Source, is_path
from lcerank.data.readers.roles import AmbiguousError
from lcerank.data.readers.summary import suspend_read_scope
from lcerank.data.splits import SPLITS
from lcerank.errors import InputError
from lcerank.progress import suppress_messages
from lcerank.storage.artifacts import is_artifact


@dataclass
class DatasetSources:
    """`labels` maps each split to its qrels if there are `queries`, and otherwise to a table of examples."""

    corpus: Source | Corpus | None = None
    queries: list[Source] = field(default_factory=list)
    labels: dict[str, Source] = field(default_factory=dict)
    table_error: InputError | None = None  # The reason that a table was read as a corpus, not as examples.


def find_sources(data: Source | Corpus | None, options: ReadOptions) -> DatasetSources:
    if data is None or isinstance(data, Corpus):
        return DatasetSources(data)
    if isinstance(data, str) and named_datasets.is_dataset_name(data):
        labels: dict[str, Any] = named_datasets.find_labelled_splits(data)
        return DatasetSources(data, [data] if not labels and named_datasets.has_queries(data) else [], labels)
    if is_path(data) and (directory := Path(str(data))).is_dir():
        return _find_directory_sources(directory)
    if (
        isinstance(data, Mapping)
        and data
        and all(key in SPLIT_BY_ALIAS and not isinstance(data[key], str) for key in data)
    ):
        return DatasetSources(labels={SPLIT_BY_ALIAS[key]: table for key, table in data.items()})
    return _classify_table(list(data) if isinstance(data, Iterator) else data, options)


def sample_records(source: Source, schema: ColumnSchema, options: ReadOptions, count: int = 50) -> list[dict[str, Any]]:
    """Return the first `count` records of `source`, read as `schema`, without reporting anything."""
    with suppress_messages(), suspend_read_scope():
        return list(islice(Records(source, schema, options, "The table"), count))


def _find_directory_sources(directory: Path) -> DatasetSources:
    if is_artifact(directory):
        return DatasetSources(directory)
    labels = {split: path for split in SPLITS for path in directories.find_files(directory, split)}
    for path in directories.find_files(directory, "qrels"):
        labels.setdefault("train", path)
    labels = labels or directories.find_split_tables(directory)
    queries = directories.find_files(directory, "queries")
    if not labels and not queries:
        return DatasetSources(directory)
    subdirectories = (directory / name for name in ("corpus", "documents", "docs") if (directory / name).is_dir())
    corpus = next(chain(directories.find_files(directory, "corpus"), subdirectories), None)
    return DatasetSources(corpus, list(queries), dict(labels))


def _classify_table(table: Source, options: ReadOptions) -> DatasetSources:
    if isinstance(table, Mapping) and all(isinstance(value, str | Mapping) for value in table.values()):
        return DatasetSources(table)
    try:
        sample_records(table, EXAMPLES, options, 1)
    except InputError as error:
        if not isinstance(error, AmbiguousError) and "query" not in (options.columns or {}):
            with suppress(InputError):
                sample_records(table, DOCUMENTS, options, 1)
                return DatasetSources(table, table_error=error)
        raise
    return DatasetSources(labels={"train": table})
