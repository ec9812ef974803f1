"""Train and run cross-encoder rerankers with Localized Contrastive Estimation.

Each name is imported when it is first used, so that evaluation and lexical search never wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lcerank.version import __version__ as __version__

if TYPE_CHECKING:
    from lcerank.config.recipe import Recipe as Recipe
    from lcerank.data import Corpus as Corpus
    from lcerank.data import Groups as Groups
    from lcerank.data import Run as Run
    from lcerank.data import read_qrels as read_qrels
    from lcerank.data import read_queries as read_queries
    from lcerank.errors import LcerankError as LcerankError
    from lcerank.evaluation import compare as compare
    from lcerank.evaluation import evaluate as evaluate
    from lcerank.reranking.finetuning.dev import Dev as Dev
    from lcerank.reranking.finetuning.train import train as train
    from lcerank.reranking.reranker import Reranker as Reranker
    from lcerank.retrieval import BM25 as BM25
    from lcerank.retrieval import Index as Index
    from lcerank.retrieval import QueryLikelihood as QueryLikelihood
    from lcerank.retrieval import Retriever as Retriever
    from lcerank.retrieval import fuse as fuse
    from lcerank.retrieval import tune_bm25 as tune_bm25
    from lcerank.retrieval.engine import Engine as Engine
    from lcerank.serving.server import Server as Server
    from lcerank.serving.server import serve as serve
    from lcerank.workflows.check import check as check
    from lcerank.workflows.demo import demo as demo
    from lcerank.workflows.export import export as export
    from lcerank.workflows.first_stage import open_index as open_index
    from lcerank.workflows.fit import fit as fit
    from lcerank.workflows.mining import mine as mine
    from lcerank.workflows.pipeline import Pipeline as Pipeline
    from lcerank.workflows.study.entry import study as study

_NAMES_BY_MODULE = {
    "data": ("Corpus", "Groups", "Run", "read_qrels", "read_queries"),
    "errors": ("LcerankError",),
    "evaluation": ("compare", "evaluate"),
    "reranking.reranker": ("Reranker",),
    "retrieval": ("BM25", "Index", "QueryLikelihood", "Retriever", "fuse", "tune_bm25"),
    "retrieval.engine": ("Engine",),
    "serving.server": ("Server", "serve"),
    "reranking.finetuning.dev": ("Dev",),
    "reranking.finetuning.train": ("train",),
    "config.recipe": ("Recipe",),
    "workflows.check": ("check",),
    "workflows.demo": ("demo",),
    "workflows.export": ("export",),
    "workflows.first_stage": ("open_index",),
    "workflows.fit": ("fit",),
    "workflows.mining": ("mine",),
    "workflows.pipeline": ("Pipeline",),
    "workflows.study.entry": ("study",),
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
