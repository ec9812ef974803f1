"""The dev set, on which checkpoints and approximate scoring modes are selected."""

from dataclasses import dataclass, replace

import numpy as np

from lcerank.config.recipe import Recipe
from lcerank.data import Corpus, Qrels, Queries, Run, sample_queries
from lcerank.errors import InputError
from lcerank.evaluation import evaluate

DEV_MEASURE = "nDCG@10"


@dataclass(frozen=True)
class Dev:
    """Labelled validation queries, with their first-stage `run`."""

    run: Run
    corpus: Corpus
    queries: Queries
    qrels: Qrels

    def sample(self, limit: int, seed: int) -> Dev:
        """Return a seeded sample of at most `limit` queries that have a text."""
        query_ids = sample_queries([query for query in self.qrels if query in self.queries], limit, seed)
        run = self.run.select(query_ids).bind(self.corpus)
        if not len(run.docs):
            raise InputError(
                "No dev query has a text, a label and results in the run. Check that they use the same query ids."
            )
        return replace(self, run=run, qrels={query: self.qrels[query] for query in query_ids})

    def compute_query_metrics(self, run: Run, recipe: Recipe) -> np.ndarray:
        """Return the nDCG@10 of `run` for each query, in the order of `qrels`."""
        evaluation = evaluate(self.qrels, run, DEV_MEASURE, relevance_level=recipe.relevance_level, corpus=self.corpus)
        return evaluation.per_query[DEV_MEASURE]

    def compute_metric(self, run: Run, recipe: Recipe) -> float:
        return float(self.compute_query_metrics(run, recipe).mean())
