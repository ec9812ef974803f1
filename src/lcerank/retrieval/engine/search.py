"""A retriever that converts a search engine's hits to a run."""

import itertools
import math
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from lcerank import progress
from lcerank.data import Queries, Run
from lcerank.data.ragged import compute_offsets
from lcerank.errors import InputError
from lcerank.retrieval.engine.connection import EngineConnection, EngineError, JsonObject, validate_url
from lcerank.retrieval.engine.template import fill_template, load_template, set_result_count
from lcerank.retrieval.retriever import check_k
from lcerank.storage.artifacts import StrPath

_QUERY_BATCH_SIZE = 50
# OpenSearch separates the results of a `hybrid` query's clauses with hits that score about -4.4e9 and -9.5e9. A
# normalization processor removes them.
_MAX_HYBRID_SENTINEL_SCORE = -4.4e9


class Engine:
    """Searches `index` in OpenSearch or Elasticsearch. It is read-only and stores no credentials.

    `template` is the search that production sends, with `{{query}}` for the text; by default every field is matched.
    `id_field` is the field that contains the corpus's document ids. `ca_file` is a private certificate authority.
    """

    def __init__(
        self,
        url: str,
        index: str,
        template: StrPath | Mapping[str, Any] | None = None,
        *,
        id_field: str = "_id",
        ca_file: StrPath | None = None,
    ) -> None:
        if not index.strip(". "):
            raise InputError(f"The engine's `index` must be the name of an index or an alias; got {index!r}.")
        self.url, self.index, self.id_field = validate_url(url), index, id_field
        self.name = f"engine (index={index})"  # Reports are shared, so they omit the URL.
        self._template, self._ca_file = load_template(template), ca_file

    def __repr__(self) -> str:
        return f"Engine({self.url!r}, {self.index!r}, {self._template!r}, id_field={self.id_field!r})"

    def search(self, queries: Queries, k: int = 100) -> Run:
        """Return at most `k` documents for each query, in the engine's order. A blank query has no results."""
        check_k(k)
        template = set_result_count(self._template, k)
        if template["size"] < k and len(queries) > 1:
            progress.log_message(
                f"The template's rank window limits each query to {template['size']:,} results, not {k:,}."
            )
        if self.id_field != "_id":
            template["fields"] = [*template.get("fields", ()), self.id_field]
        hit_counts, doc_ids, scores = [], [pa.array([], pa.large_string())], [np.empty(0)]
        with (
            closing(EngineConnection(self.url, self.index, self._ca_file)) as connection,
            progress.show_progress_bar("Searching", len(queries), "queries") as advance,
        ):
            for batch in itertools.batched(queries, _QUERY_BATCH_SIZE, strict=False):
                texts = {query_id: queries[query_id] for query_id in batch if queries[query_id].strip()}
                hits = connection.search({query_id: fill_template(template, text) for query_id, text in texts.items()})
                results = [self._convert_hits(hits.get(query_id, [])) for query_id in batch]
                hit_counts += [len(result) for result in results]
                doc_ids.append(pa.array([doc_id for result in results for doc_id in result], pa.large_string()))
                scores.append(np.array([score for result in results for score in result.values()], np.float64))
                advance(len(batch))
        docs = pa.concat_arrays(doc_ids).dictionary_encode()
        return Run.from_arrays(
            list(queries), compute_offsets(hit_counts), docs.indices.to_numpy(), np.concatenate(scores), docs.dictionary
        )

    def _convert_hits(self, hits: list[JsonObject]) -> dict[str, float]:
        """Return strictly decreasing scores by document id, keeping each document's first hit.

        Scores that are missing or contradict the engine's order are replaced by the negated rank. A run orders ties
        by id, so a tied score is lowered by one float64 step.
        """
        scores: list[Any] = [hit.get("_score") for hit in hits]
        if any(score is not None and score <= _MAX_HYBRID_SENTINEL_SCORE for score in scores):
            raise EngineError(
                f"{self.url} ran a hybrid query without a normalization processor, so its results are not merged. "
                'Add "search_pipeline": "NAME" to the template, or set the index\'s default search pipeline.'
            )
        if None in scores or any(previous < score for previous, score in itertools.pairwise(scores)):
            scores = [-rank for rank in range(1, len(hits) + 1)]
        scores = list(
            itertools.accumulate(scores, lambda previous, score: min(score, math.nextafter(previous, -math.inf)))
        )
        return {self._get_document_id(hit): score for hit, score in zip(hits[::-1], scores[::-1], strict=True)}

    def _get_document_id(self, hit: JsonObject) -> str:
        if self.id_field == "_id":
            return hit["_id"]
        values = hit.get("fields", {}).get(self.id_field, [])
        if len(values) != 1:
            raise EngineError(
                f"Document {hit['_id']!r} in {self.index!r} has {len(values)} values in the field {self.id_field!r}. "
                "Pass the field that contains the corpus's id as --engine-id-field."
            )
        return str(values[0])
