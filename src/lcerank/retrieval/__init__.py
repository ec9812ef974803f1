"""First-stage retrieval: an inverted index of raw counts, the retrievers over it, and run fusion.

Names are imported on first use, because the command line reads the registry without importing NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lcerank.retrieval.fusion import fuse
    from lcerank.retrieval.index import Index
    from lcerank.retrieval.lexical.analysis import analyse
    from lcerank.retrieval.lexical.bm25 import BM25
    from lcerank.retrieval.lexical.query_likelihood import QueryLikelihood
    from lcerank.retrieval.lexical.tuning import tune_bm25
    from lcerank.retrieval.retriever import Retriever

__all__ = ["BM25", "Index", "QueryLikelihood", "Retriever", "analyse", "fuse", "tune_bm25"]

_MODULE_BY_NAME = {
    "BM25": "lexical.bm25",
    "Index": "index",
    "QueryLikelihood": "lexical.query_likelihood",
    "Retriever": "retriever",
    "analyse": "lexical.analysis",
    "fuse": "fusion",
    "tune_bm25": "lexical.tuning",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
