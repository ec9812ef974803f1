"""Reading and sampling of queries."""

import hashlib
from collections.abc import Iterable
from typing import Any

from xxhash import xxh3_64_hexdigest

from lcerank.config.data import Columns, ReadOptions
from lcerank.data.readers.columns import NONE, QUERIES
from lcerank.data.readers.label_audit import read_split
from lcerank.data.readers.records import Records, Source
from lcerank.errors import InputError

Queries = dict[str, str]


def read_queries(source: Source, columns: Columns | None = None, **read_options: Any) -> Queries:
    """Return each query's text by its id, in the source's order."""
    return read_queries_with_splits(source, ReadOptions.convert(columns, **read_options))[0]


def read_queries_with_splits(source: Source, options: ReadOptions) -> tuple[Queries, dict[str, str]]:
    """Return the queries, and the split of each query id for which the source names one.

    Missing ids are row numbers if `source` has only queries, and hashes of the text if it has other columns.
    """
    queries: Queries = {}
    splits = {}
    records = Records(source, QUERIES, options, "The queries")
    for row_number, record in enumerate(records, 1):
        if "query_id" in record:
            query_id = record["query_id"]
        elif not records.summary.unread_columns or records.schema.user_columns.get("query_id") == NONE:
            query_id = f"row-{row_number}"
        else:
            query_id = make_query_id(record["query"])
        if queries.setdefault(query_id, record["query"]) != record["query"]:
            raise records.create_error(f"query {query_id!r} already has another text. Query ids must be unique.")
        if split := read_split(record, records):
            splits[query_id] = split
    if not queries:
        raise InputError(f"{records.name} contains no queries. At least one is required.")
    return queries, splits


def make_query_id(text: str) -> str:
    """Return an id that depends only on `text`, so that samples do not depend on the order of a table's rows."""
    return f"q-{xxh3_64_hexdigest(text.encode())}"


def sample_queries(query_ids: Iterable[str], limit: int | None, seed: int) -> list[str]:
    """Return up to `limit` ids that depend only on `query_ids` and `seed`. A smaller `limit` returns a prefix."""
    if limit is not None and limit < 0:
        raise InputError(f"The query `limit` must be at least 0; got {limit}.")
    return sorted(set(query_ids), key=lambda key: hashlib.sha256(f"{seed} {key}".encode()).digest())[:limit]
