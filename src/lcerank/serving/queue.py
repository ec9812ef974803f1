"""One queue for all requests, which forms token-budget batches under the fair sojourn protocol.

A request's priority is the virtual time at which it would finish if all requests shared the model equally (processor
sharing). So small requests overtake a large one, equal ones are served in arrival order, and none finishes later than
under processor sharing.
"""

import asyncio
from bisect import insort
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

import numpy as np

from lcerank.reranking.early_exit import Scores
from lcerank.reranking.reranker import Document
from lcerank.serving.metrics import Metrics

_TextPair = tuple[str, Document]

_MAX_RUNNING_BATCHES = 2  # One batch is prepared while another runs.


class _VirtualClock:
    """Virtual time, in the tokens that each request would have received under processor sharing."""

    def __init__(self) -> None:
        self._now = 0.0
        self._finish_times: list[float] = []  # Virtual finish times after `_now`, ascending.

    def add_request(self, token_count: int) -> float:
        """Return the virtual finish time of a request that arrives now."""
        finish_time = self._now + token_count
        insort(self._finish_times, finish_time)
        return finish_time

    def remove_request(self, finish_time: float) -> None:
        if finish_time in self._finish_times:
            self._finish_times.remove(finish_time)

    def advance_time(self, token_count: float) -> None:
        """Divide `token_count` processed tokens equally among the requests that are unfinished in virtual time."""
        while self._finish_times:
            tokens_until_finish = (self._finish_times[0] - self._now) * len(self._finish_times)
            if token_count < tokens_until_finish:
                self._now += token_count / len(self._finish_times)
                return
            token_count -= tokens_until_finish
            self._now = self._finish_times.pop(0)


@dataclass(eq=False)
class _QueuedRequest:
    pairs: Sequence[_TextPair]
    token_counts: Sequence[int]
    finish_time: float
    scores: Scores
    future: asyncio.Future[Scores]
    dispatched_count: int = 0
    scored_count: int = 0


_Batch = list[tuple[_QueuedRequest, int]]  # Each pair as its request and its index in that request.


class BatchQueue:
    """Used from one event loop. Only `score_batch` runs on other threads."""

    def __init__(self, score_batch: Callable[[list[_TextPair]], Scores], token_budget: int, metrics: Metrics) -> None:
        self._score_batch = score_batch
        self._token_budget = token_budget
        self._metrics = metrics
        self._executor = ThreadPoolExecutor(_MAX_RUNNING_BATCHES, "lcerank-batch")
        self._running_batch_count = 0
        self._requests: list[_QueuedRequest] = []
        self._clock = _VirtualClock()

    async def score_pairs(self, pairs: Sequence[_TextPair], token_counts: Sequence[int]) -> Scores:
        """Return the logits of `pairs`, whose lengths are `token_counts`. Cancellation drops undispatched pairs."""
        scores = np.empty(len(pairs), dtype=np.float32)
        if not pairs:
            return scores
        finish_time = self._clock.add_request(sum(token_counts))
        request = _QueuedRequest(pairs, token_counts, finish_time, scores, asyncio.get_running_loop().create_future())
        insort(self._requests, request, key=attrgetter("finish_time"))
        self._metrics.queued_tokens.inc(sum(token_counts))
        self._start_batches()
        try:
            return await request.future
        finally:
            if request in self._requests:
                self._drop_request(request)

    def _drop_request(self, request: _QueuedRequest) -> None:
        self._requests.remove(request)
        self._clock.remove_request(request.finish_time)
        self._metrics.queued_tokens.dec(sum(request.token_counts[request.dispatched_count :]))
        self._metrics.dropped_pairs.inc(len(request.pairs) - request.dispatched_count)

    def _start_batches(self) -> None:
        while self._requests and self._running_batch_count < _MAX_RUNNING_BATCHES:
            batch = self._dequeue_batch()
            pairs = [request.pairs[index] for request, index in batch]
            self._running_batch_count += 1
            batch_future = asyncio.get_running_loop().run_in_executor(self._executor, self._score_batch, pairs)
            batch_future.add_done_callback(partial(self._complete_batch, batch))

    def _dequeue_batch(self) -> _Batch:
        """Return the next pairs within the token budget. A pair that exceeds it forms a batch of one."""
        batch: _Batch = []
        token_count = 0
        while self._requests:
            request = self._requests[0]
            index = request.dispatched_count
            if batch and token_count + request.token_counts[index] > self._token_budget:
                break
            batch.append((request, index))
            token_count += request.token_counts[index]
            request.dispatched_count += 1
            if request.dispatched_count == len(request.pairs):
                del self._requests[0]
        self._clock.advance_time(token_count if self._requests else np.inf)
        self._metrics.queued_tokens.dec(token_count)
        self._metrics.batches.inc()
        self._metrics.pairs.inc(len(batch))
        self._metrics.tokens.inc(token_count)
        return batch

    def _complete_batch(self, batch: _Batch, batch_future: asyncio.Future[Scores]) -> None:
        self._running_batch_count -= 1
        self._start_batches()
        error = batch_future.exception()
        for batch_index, (request, index) in enumerate(batch):
            if request.future.done():
                continue
            if error:
                request.future.set_exception(error)
                continue
            request.scores[index] = batch_future.result()[batch_index]
            request.scored_count += 1
            if request.scored_count == len(request.pairs):
                request.future.set_result(request.scores)
