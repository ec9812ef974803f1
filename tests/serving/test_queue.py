import asyncio

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcerank.serving.metrics import Metrics
from lcerank.serving.queue import BatchQueue

TOKEN_BUDGET = 100


class RecordingModel:
    """A pair is a request's name and a number, which is both its size and its score."""

    def __init__(self):
        self.batches = []
        self.queue = BatchQueue(self._score_batch, TOKEN_BUDGET, Metrics())

    def _score_batch(self, pairs):
        self.batches.append(pairs)
        return np.array([1 / (name != "fail") * size for name, size in pairs], np.float32)

    def submit_request(self, name, sizes):
        return asyncio.ensure_future(self.queue.score_pairs([(name, size) for size in sizes], sizes))

    def count_tokens(self, name):
        return sum(size for batch in self.batches for request_name, size in batch if request_name == name)


@given(st.lists(st.lists(st.integers(1, 150), max_size=12), max_size=8))
def test_queue_returns_scores_per_request_from_batches_within_budget(requests):
    model = RecordingModel()

    async def run_scenario():
        return await asyncio.gather(*(model.submit_request(name, sizes) for name, sizes in enumerate(requests)))

    assert [scores.tolist() for scores in asyncio.run(run_scenario())] == requests
    assert sum(map(len, model.batches)) == sum(map(len, requests))
    assert all(len(batch) == 1 or sum(size for _, size in batch) <= TOKEN_BUDGET for batch in model.batches)


def test_queue_batches_equal_requests_in_arrival_order():
    model = RecordingModel()

    async def run_scenario():
        await asyncio.gather(*(model.submit_request(name, [10, 10]) for name in range(22)))

    asyncio.run(run_scenario())

    names = sorted([name for name, _ in batch[::2]] for batch in model.batches)
    assert names == [[0], [1], *(list(range(start, start + 5)) for start in (2, 7, 12, 17))]


def test_small_request_overtakes_large_request():
    model = RecordingModel()

    async def run_scenario():
        large = model.submit_request("large", [10] * 10_000)
        await model.submit_request("small", [10] * 5)
        preceding_tokens = model.count_tokens("large")
        await large
        return preceding_tokens

    assert asyncio.run(run_scenario()) < 2_000


def test_large_request_is_not_starved_by_small_requests():
    model, client_count, size = RecordingModel(), 20, 1000

    async def run_client(large):
        while not large.done():
            await model.submit_request("small", [10] * 5)

    async def run_scenario():
        large = model.submit_request("large", [10] * (size // 10))
        await asyncio.wait_for(asyncio.gather(*(run_client(large) for _ in range(client_count))), 120)

    asyncio.run(run_scenario())

    assert size < model.count_tokens("small") < 2 * client_count * size


def test_cancelled_request_gets_no_further_batches():
    model = RecordingModel()

    async def run_scenario():
        cancelled = model.submit_request("cancelled", [10] * 1000)
        await asyncio.sleep(0)
        cancelled.cancel()
        await model.submit_request("next", [10] * 2000)

    asyncio.run(run_scenario())

    assert model.count_tokens("cancelled") <= 4 * TOKEN_BUDGET


def test_queue_fails_requests_of_failed_batch_and_continues():
    model = RecordingModel()

    async def run_scenario():
        with pytest.raises(ZeroDivisionError):
            await model.submit_request("fail", [10] * 100)
        return await model.submit_request("next", [10] * 30)

    assert asyncio.run(run_scenario()).tolist() == [10] * 30
