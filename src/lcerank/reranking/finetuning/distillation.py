"""Teacher scores for the groups that training will sample."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from lcerank import distributed, progress
from lcerank.config.recipe import Recipe
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Corpus, Groups
from lcerank.data.readers.token_ids import TokenIds
from lcerank.errors import InputError
from lcerank.nn.backends.selection import select_backend
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.nn.tokenization import PairTokenizer
from lcerank.reranking.early_exit import Scores
from lcerank.reranking.scorer import Scorer, TextPairs
from lcerank.retrieval.arrays import get_or_compute_arrays

_PAIRS_PER_BLOCK = 16_384  # Pairs per cache entry, which bounds the work that an interruption loses.


class Teacher:
    """A reranker that scores documents with its own tokenizer and input format."""

    def __init__(self, model_name: str, runtime: RuntimeConfig) -> None:
        checkpoint = load_checkpoint(model_name)
        self.scorer = Scorer(checkpoint, select_backend(checkpoint.config, runtime.device, "auto", runtime.threads))
        self.fingerprint = checkpoint.fingerprint

    def check_vocabulary(self, groups: Groups, student: PairTokenizer) -> None:
        """Raise `InputError` if `groups` holds token ids of `student` that differ from the teacher's."""
        tokenizer = self.scorer.pair_tokenizer.tokenizer
        if isinstance(groups.queries[0], TokenIds) and tokenizer.get_vocab() != student.tokenizer.get_vocab():
            raise InputError(
                f"The training data is token ids, but teacher={self.scorer.name} has a different vocabulary. "
                "Pass the data as text, or choose a teacher with the model's vocabulary."
            )

    def score_pairs(self, corpus: Corpus, queries: NDArray[np.object_], rows: NDArray[np.int64]) -> Scores:
        """Return the logit of `queries[i]` and the document in corpus row `rows[i]`, for each i."""
        blocks = [slice(start, start + _PAIRS_PER_BLOCK) for start in range(0, len(rows), _PAIRS_PER_BLOCK)]
        world_size = distributed.get_world_size()
        with progress.show_progress_bar("Scoring with the teacher", len(rows), "pairs") as advance:
            scores = [
                self._score_block(corpus, queries[block], rows[block], lambda count: advance(count * world_size))
                for block in blocks
            ]
        return np.concatenate(scores)

    def _score_block(
        self, corpus: Corpus, queries: NDArray[np.object_], rows: NDArray[np.int64], advance: Callable[[int], None]
    ) -> Scores:
        def score_shard(shard: slice) -> Scores:
            def read_pairs(chunk: slice) -> TextPairs:
                documents = self.scorer.pair_tokenizer.read_documents(corpus, rows[shard][chunk])
                return list(zip(queries[shard][chunk], documents, strict=True))

            return self.scorer.score_in_chunks(len(rows[shard]), read_pairs, advance)

        key = [self.fingerprint, corpus.fingerprint, queries.tolist(), hashlib.sha256(rows.tobytes()).hexdigest()]
        return get_or_compute_arrays(
            "teacher", key, lambda: [distributed.sharded(len(rows), score_shard)], collective=True
        )[0]


def compute_teacher_scores(teachers: Sequence[Teacher], groups: Groups, recipe: Recipe, group_count: int) -> Scores:
    """Return the teachers' mean logits, of shape [group_count, group_size]. Each distinct pair is scored once."""
    query_indices: dict[str, int] = {}
    pair_ids = np.full((group_count, recipe.group_size), -1)
    for index in range(group_count):
        ((query, rows),) = groups.sample_for_recipe(recipe, index, 1)
        query_index = query_indices.setdefault(query, len(query_indices))
        pair_ids[index, : len(rows)] = query_index * len(groups.corpus) + rows.astype(np.int64)
    unique_ids, inverse = np.unique(pair_ids[pair_ids >= 0], return_inverse=True)
    pair_query_indices, rows = np.divmod(unique_ids, len(groups.corpus))
    queries = np.array(list(query_indices), dtype=object)[pair_query_indices]
    unique_scores = np.mean([teacher.score_pairs(groups.corpus, queries, rows) for teacher in teachers], axis=0)
    scores = np.zeros(pair_ids.shape, np.float32)
    scores[pair_ids >= 0] = unique_scores[inverse]
    return scores
