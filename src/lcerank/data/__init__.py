"""Corpora, queries, qrels, runs and training groups, and their file formats."""

from lcerank.config.data import Columns
from lcerank.data.corpus import Corpus
from lcerank.data.dataset import Dataset
from lcerank.data.groups import Groups
from lcerank.data.qrels import Qrels, read_qrels, write_qrels
from lcerank.data.queries import Queries, read_queries, sample_queries
from lcerank.data.readers.records import Source
from lcerank.data.readers.token_ids import TokenIds
from lcerank.data.run import Run

__all__ = [
    "Columns",
    "Corpus",
    "Dataset",
    "Groups",
    "Qrels",
    "Queries",
    "Run",
    "Source",
    "TokenIds",
    "read_qrels",
    "read_queries",
    "sample_queries",
    "write_qrels",
]
