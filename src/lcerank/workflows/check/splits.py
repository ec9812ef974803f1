"""Checks for leakage and sample size in the dev and test splits. They read the test queries, never the test qrels."""

import math
from collections.abc import Iterator

from lcerank.config.recipe import Recipe
from lcerank.data import Dataset
from lcerank.workflows.check.diagnostic import DataDiagnostic, format_example
from lcerank.workflows.check.unlabelled import split_words

_Z_95 = 1.96  # The two-sided 95% quantile of the standard normal distribution.
_DIFFERENCE_STD = 0.25  # A typical standard deviation, over queries, of the difference in nDCG@10 between two rankers.
_MIN_QUERY_COUNTS = {"test": 100, "dev": 30}
_RECOMMENDED_QUERY_COUNTS = {"test": 600, "dev": 100}


def find_leaked_queries(dataset: Dataset) -> Iterator[DataDiagnostic]:
    queries = dataset.queries
    if leaked_ids := dataset.leaked_query_ids:
        total = len(dataset.train) + len(dataset.dev) + len(leaked_ids)
        yield DataDiagnostic(
            "leaked_queries",
            len(leaked_ids),
            total,
            f"{len(leaked_ids):,} of {total:,} training and dev queries also appear in a later split.",
            f"query {format_example(leaked_ids[0], queries[leaked_ids[0]])}",
            "lcerank excludes them from the earlier split. Remove them from your files if other tools read those.",
            warning=len(leaked_ids) > 0.02 * total,
        )
    # Exact duplicates were already removed, so the remaining matches differ in word order or punctuation.
    earlier_ids_by_key = {_sort_words(queries[query]): query for query in dataset.train}
    reworded_pairs: dict[str, str] = {}
    for split in dataset.dev, dataset.test:
        keys = {query: _sort_words(queries[query]) for query in split}
        reworded_pairs |= {
            query: earlier_ids_by_key[key] for query, key in keys.items() if key and key in earlier_ids_by_key
        }
        earlier_ids_by_key |= {key: query for query, key in keys.items()}
    if reworded_pairs:
        total = len(dataset.dev) + len(dataset.test)
        yield DataDiagnostic(
            "reworded_queries",
            len(reworded_pairs),
            total,
            f"{len(reworded_pairs):,} of {total:,} dev and test queries have the same words as a query of an "
            "earlier split.",
            " and ".join(format_example(query, queries[query]) for query in next(iter(reworded_pairs.items()))),
            "A model can memorize these, which inflates its measured gain. Put each pair in one split.",
            warning=len(reworded_pairs) > 0.02 * total,
        )


def _sort_words(text: str) -> str:
    return " ".join(sorted(split_words(text)))


def check_split_sizes(dataset: Dataset, recipe: Recipe) -> Iterator[DataDiagnostic]:
    if dataset.has_generated_labels:  # More generated queries would not make the evaluation more reliable.
        return
    for split_name, purpose in ("test", "the final evaluation"), ("dev", "model selection"):
        split = getattr(dataset, split_name)
        query_count = min(len(split), recipe.max_eval_queries or len(split))
        if query_count >= _RECOMMENDED_QUERY_COUNTS[split_name]:
            continue
        margin, target_count = _compute_margin(query_count), _RECOMMENDED_QUERY_COUNTS[split_name]
        action = "Raise --max-eval-queries" if len(split) >= target_count else f"Label more {split_name} queries"
        yield DataDiagnostic(
            f"few_{split_name}_queries",
            query_count,
            len(split),
            f"With {query_count:,} {split_name} {'query' if query_count == 1 else 'queries'}, {purpose} cannot "
            f"distinguish an nDCG@10 gain of less than about {margin:.3f} from sampling error.",
            "a measured gain of 0.020 would have a 95% confidence interval of about "
            f"{0.02 - margin:+.3f} to {0.02 + margin:+.3f}",
            f"{action}: {target_count} queries reduce that to {_compute_margin(target_count):.3f}.",
            warning=query_count < _MIN_QUERY_COUNTS[split_name],
        )


def _compute_margin(query_count: int) -> float:
    """Return the half-width of the 95% confidence interval of a mean nDCG@10 difference."""
    return _Z_95 * _DIFFERENCE_STD / math.sqrt(query_count)
