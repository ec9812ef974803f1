"""A reranker as a PyTerrier transformer, and a PyTerrier pipeline as a first stage."""

import numpy as np

from lcerank.data import Queries, Run
from lcerank.errors import InputError, require_extra
from lcerank.integrations.ranking import RerankerSource, can_apply_policy, load_reranker

with require_extra("pyterrier"):
    import pandas as pd
    import pyterrier as pt

_QUERY_BATCH_SIZE = 1000  # Bounds memory use: PyTerrier's retrievers return 1,000 results per query by default.


class LceTransformer(pt.Transformer):
    """Reranks a result frame with `query` and `text` columns. The new scores are on the scale of logits.

    The model's depth and blend apply only if `first_stage` is the tag of the first stage that they were fitted for.
    """

    def __init__(self, model: RerankerSource, use_scores: bool = True, first_stage: str | None = None) -> None:
        self.reranker, self.use_scores, self.first_stage = load_reranker(model), use_scores, first_stage

    def __repr__(self) -> str:
        return f"LceTransformer({self.reranker.name!r})"

    def transform(self, inp: pd.DataFrame) -> pd.DataFrame:
        pt.validate.result_frame(inp, extra_columns=["query", "text"], context=self)
        use_scores = self.use_scores and "score" in inp and can_apply_policy(self.reranker, self.first_stage)
        documents = inp.to_dict("records")
        scores, order = np.empty(len(inp)), []
        for rows in inp.groupby("qid", sort=False).indices.values():
            query = documents[rows[0]]["query"]
            first_stage_scores = inp["score"].to_numpy()[rows] if use_scores else None
            candidates = [{"text": documents[row]["text"], "metadata": documents[row]} for row in rows]
            for hit in self.reranker.rank(query, candidates, None, first_stage_scores, first_stage=self.first_stage):
                scores[rows[hit.index]] = hit.score
                order.append(rows[hit.index])
        return pt.model.add_ranks(inp.assign(score=scores).iloc[order].reset_index(drop=True))


class PyTerrierRetriever:
    """Adapts a retrieval `pipeline` to `lcerank.Retriever`. Its `docno` values must be corpus document ids."""

    def __init__(self, pipeline: pt.Transformer) -> None:
        self.pipeline = pipeline
        self.name = f"PyTerrier ({type(pipeline).__name__})"  # Not `repr(pipeline)`, which may leak a path.

    def search(self, queries: Queries, k: int = 100) -> Run:
        topics = pd.DataFrame(list(queries.items()), columns=["qid", "query"])
        results: dict[str, dict[str, float]] = {query: {} for query in queries}
        for start in range(0, len(topics), _QUERY_BATCH_SIZE):
            retrieved = self.pipeline.transform(topics.iloc[start : start + _QUERY_BATCH_SIZE].copy())
            if missing_columns := [column for column in ("qid", "docno", "score") if column not in retrieved]:
                raise InputError(
                    f"{self.name} returned no {' or '.join(missing_columns)} column. Pass a retrieval pipeline."
                )
            retrieved = retrieved.astype({"qid": str, "docno": str}).sort_values(["score", "docno"], ascending=False)
            top_k = retrieved.drop_duplicates(["qid", "docno"]).groupby("qid").head(k)
            for query, document, score in zip(top_k["qid"], top_k["docno"], top_k["score"], strict=True):
                results[query][document] = score
        return Run.from_dict(results)
