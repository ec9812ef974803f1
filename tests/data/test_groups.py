import json
import shutil
from collections import Counter

import numpy as np
import pytest

from lcerank.data import Corpus, Groups


@pytest.fixture
def groups():
    """Query i has the positives 100i + 1 and 100i + 2, and 3i + 1 negatives from 100i + 10."""
    corpus = Corpus.from_documents({"id": f"d{i}", "title": "T", "text": f"text {i}"} for i in range(500))
    positives = [np.array([1, 2]) + 100 * i for i in range(5)]
    negatives = [np.arange(3 * i + 1) + 100 * i + 10 for i in range(5)]
    return Groups(corpus, list("abcde"), list("01234"), positives, negatives, {"queries": 6})


def sample_texts(groups, *arguments):
    return [(query, groups.corpus.get_texts(rows)) for query, rows in groups.sample_groups(*arguments)]


def test_group_has_one_positive_then_distinct_negatives_up_to_pool_size(groups):
    for query, rows in groups.sample_groups(0, 0, 50, 8):
        i = int(query)
        assert rows[0] in groups.positives[i]
        assert len(set(rows[1:]) & set(groups.negatives[i])) == len(rows) - 1 == min(7, 3 * i + 1)


def test_each_epoch_has_every_query_once_in_a_new_order(groups):
    epochs = [tuple(query for query, _ in groups.sample_groups(0, 5 * epoch, 5, 2)) for epoch in range(10)]

    assert all(sorted(epoch) == groups.queries for epoch in epochs)
    assert len(set(epochs)) > 5


def test_uniform_sampling_selects_rows_with_equal_frequency(groups):
    row_counts = Counter(row for query, rows in groups.sample_groups(1, 0, 5000, 4) if query == "4" for row in rows)

    assert [row_counts[row] for row in groups.positives[4]] == pytest.approx([500] * 2, rel=0.15)
    assert [row_counts[row] for row in groups.negatives[4]] == pytest.approx([3000 / 13] * 13, rel=0.25)


def test_ranked_sampling_weights_negatives_by_rank(groups):
    row_counts = Counter(rows[1] for query, rows in groups.sample_groups(1, 0, 20_000, 2, "ranked") if query == "4")

    weights = [1 / rank for rank in range(6, 19)]
    expected = [4000 * weight / sum(weights) for weight in weights]
    assert [row_counts[row] for row in groups.negatives[4]] == pytest.approx(expected, rel=0.2)


def test_read_preserves_order_of_negatives(file):
    lines = [{"query": "why", "pos": ["A"], "neg": ["B", "C"]}, {"query": "how", "pos": ["E"], "neg": list("DCBC")}]
    groups = Groups.read(file("\n".join(map(json.dumps, lines))))

    assert groups.corpus.get_texts(groups.negatives[1]) == ["D", "C", "B"]


def test_sample_depends_only_on_seed_and_index(groups):
    all_samples = sample_texts(groups, 3, 0, 20, 4)

    assert sample_texts(groups, 3, 13, 4, 4) == all_samples[13:17]
    assert sample_texts(groups, -3, 0, 20, 4) != all_samples


def test_saved_groups_include_their_documents_and_return_same_samples(groups, tmp_path):
    groups.save(tmp_path / "a")
    groups.save(tmp_path / "a", overwrite=True)
    loaded = Groups.read(shutil.move(tmp_path / "a", tmp_path / "b"))

    assert sample_texts(loaded, 0, 0, 20, 4) == sample_texts(groups, 0, 0, 20, 4)
    assert (loaded.query_ids, loaded.counts, len(loaded.corpus)) == (groups.query_ids, groups.counts, 45)


def test_groups_written_as_jsonl_return_same_samples(groups, tmp_path):
    groups.write_jsonl(tmp_path / "groups.jsonl.gz")

    assert sample_texts(Groups.read(tmp_path / "groups.jsonl.gz"), 0, 0, 20, 4) == sample_texts(groups, 0, 0, 20, 4)


@pytest.mark.parametrize("file_format", ["triples", "json"])
def test_read_removes_negatives_that_duplicate_a_positive_of_the_same_query(file, capsys, file_format):
    triples = [("Why?", "A", "B"), ("why", "B", "C"), ("why", "B", " a"), ("how", "D", "d"), ("who", "C", "A")]
    json_lines = [json.dumps({"query": query, "pos": [pos], "neg": [neg]}) for query, pos, neg in triples]
    groups = Groups.read(file("\n".join(json_lines if file_format == "json" else map("\t".join, triples))))

    assert groups.queries == ["Why?", "who"]
    assert [groups.corpus.get_texts(pool) for pool in groups.positives] == [["A", "B"], ["C"]]
    assert [groups.corpus.get_texts(pool) for pool in groups.negatives] == [["C"], ["A"]]
    assert "2 of 3 queries have training groups. Excluded: 1 with no negative." in capsys.readouterr().err
