"""Hard negative mining with any first stage."""

from typing import Any

from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Corpus, Dataset, Groups, Qrels, Queries, Run
from lcerank.errors import InputError
from lcerank.reranking.finetuning import mining
from lcerank.retrieval import Retriever
from lcerank.retrieval.registry import RetrieverConfig
from lcerank.retrieval.retriever import SearchFunction
from lcerank.workflows.first_stage import FirstStage


def mine(
    run: Run | None,
    qrels: Qrels,
    corpus: Corpus,
    queries: Queries,
    *,
    depth: int = 100,
    positives: str = "retrieved",
    relevance_level: int = 1,
    retriever: str | Retriever | SearchFunction | None = None,
    seed: int = 0,
    device: str = "auto",
    threads: int | None = None,
    **settings: Any,
) -> Groups:
    """Return positive and negative pools for `qrels`, from `run` or, if that is None, `retriever` and `settings`.

    With `positives="retrieved"` both pools come from the top `depth`. With "all", the paper's rule, every positive
    counts, and the negatives are the top `depth` that remain once the positives are removed.
    """
    if run is None:
        usable_qrels = {query: grades for query, grades in qrels.items() if queries.get(query, "").strip()}
        dataset = Dataset(
            corpus.match_qrels_granularity(qrels), queries, usable_qrels, {}, {}, relevance_level=relevance_level
        )
        language = settings.pop("language", None)
        runtime = RuntimeConfig(device=device, threads=threads)
        first_stage = FirstStage(dataset, retriever, None, RetrieverConfig(settings, language), seed, runtime)
        run = first_stage.search(usable_qrels, mining.compute_search_depth(usable_qrels, depth, positives))
    elif retriever is not None or settings:
        unused_name = "retriever" if retriever is not None else min(settings)
        raise InputError(f"`run` and `{unused_name}` are mutually exclusive: `run` is the first stage. Remove one.")
    return mining.mine(run, qrels, corpus, queries, depth=depth, positives=positives, relevance_level=relevance_level)
