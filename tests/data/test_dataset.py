import pytest

from lcerank.data import Dataset, sample_queries
from lcerank.errors import InputError

CORPUS = {"d": "a document", "e": "another"}
QUERIES = {f"q{i}": f"question {i}" for i in range(100)}


def create_qrels(start, stop):
    return {f"q{i}": {"d": 1} for i in range(start, stop)}


def read_dataset(queries=QUERIES, **inputs):
    return Dataset.read(corpus=CORPUS, queries=queries, **inputs)


def get_split_sizes(dataset):
    return len(dataset.train), len(dataset.dev), len(dataset.test)


@pytest.mark.parametrize(("count", "expected"), [(3, (1, 1, 1)), (50, (32, 8, 10)), (20_000, (17_000, 1000, 2000))])
def test_created_split_sizes_scale_with_query_count(count, expected):
    dataset = read_dataset({f"q{i}": f"question {i}" for i in range(count)}, qrels=create_qrels(0, count))

    assert get_split_sizes(dataset) == expected
    assert dataset.train | dataset.dev | dataset.test == create_qrels(0, count)
    assert "No dev or test split was given" in dataset.notes[0]


def test_duplicate_query_texts_stay_in_one_split():
    spellings = ["what is {}", "What  is {}?", " ＷＨＡＴ IS {} ", "what is {}."]
    dataset = read_dataset({f"q{i}": spellings[i % 4].format(i // 4) for i in range(100)}, qrels=create_qrels(0, 100))

    assert (
        sum(len({int(query[1:]) // 4 for query in split}) for split in (dataset.train, dataset.dev, dataset.test)) == 25
    )


def test_created_split_depends_on_seed_and_not_on_input_order():
    test = set(read_dataset(qrels=create_qrels(0, 100)).test)

    assert set(read_dataset(qrels=dict(reversed(create_qrels(0, 100).items()))).test) == test
    assert set(read_dataset(qrels=create_qrels(0, 100), seed=1).test) != test


def test_read_preserves_explicit_splits_and_creates_missing_ones():
    assert get_split_sizes(read_dataset(qrels=create_qrels(0, 80), test_qrels=create_qrels(80, 100))) == (68, 12, 20)
    assert get_split_sizes(read_dataset(qrels=create_qrels(0, 80), dev_qrels=create_qrels(80, 100))) == (64, 20, 16)
    assert get_split_sizes(read_dataset(dev_qrels=create_qrels(0, 80), test_qrels=create_qrels(80, 100))) == (
        68,
        12,
        20,
    )


def test_read_partitions_test_split_with_note_when_it_is_the_only_split():
    dataset = read_dataset(test_qrels=create_qrels(0, 100))

    assert get_split_sizes(dataset) == (65, 15, 20)
    assert "the test queries were divided by their text: 65 train, 15 dev, 20 test" in dataset.notes[0]
    assert "do not compare" in dataset.notes[1]


def test_read_reports_and_removes_queries_that_are_in_a_later_split():
    train = create_qrels(0, 61)
    dataset = read_dataset(
        QUERIES | {"q0": "Question 99?"}, qrels=train, dev_qrels=create_qrels(60, 81), test_qrels=create_qrels(80, 100)
    )

    assert (dataset.train, dataset.dev, dataset.test) == (
        create_qrels(1, 60),
        create_qrels(60, 80),
        create_qrels(80, 100),
    )
    assert "1 of 21 dev queries also appear in test, for example 'q80'" in dataset.notes[0]
    assert "1 of 61 train queries also appear in test, for example 'q0'" in dataset.notes[1]
    assert "also appear in dev, for example 'q60'" in dataset.notes[2]
    assert dataset.leaked_query_ids == ["q0", "q60", "q80"]
    assert train == create_qrels(0, 61)


def test_test_grades_do_not_change_train_or_dev():
    first = read_dataset(qrels=create_qrels(0, 82), test_qrels=create_qrels(80, 100))
    second = read_dataset(qrels=create_qrels(0, 82), test_qrels={f"q{i}": {"e": i % 2} for i in range(80, 100)})

    assert (first.train, first.dev) == (second.train, second.dev)


def test_read_reports_missing_ids_and_keeps_missing_documents_in_qrels():
    test = {"q99": {"d": 1, "gone": 1}}
    dataset = read_dataset(qrels=create_qrels(0, 50) | {"lost": {"d": 1}}, test_qrels=test)

    assert "1 of 51 labelled queries are missing from the queries or empty, for example 'lost'" in dataset.notes[0]
    assert "1 of 2 relevant documents are not in the corpus, for example 'gone'" in dataset.notes[1]
    assert dataset.test == test
    assert "lost" not in dataset.train | dataset.dev


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "No labels were found"),
        ({"qrels": {"q1": {"D77": 1}}}, "not in the corpus, for example 'D77'"),
        ({"qrels": {"1": {"d": 1}}}, "Use the queries that match these qrels"),
        ({"qrels": create_qrels(0, 9), "relevance_level": 2}, "the highest is 1"),
        ({"qrels": create_qrels(0, 2)}, "Too few distinct queries"),
        ({"qrels": create_qrels(0, 9), "test_qrels": create_qrels(0, 9)}, "Every training query is also a test query"),
    ],
)
def test_read_raises_on_unusable_qrels(inputs, message):
    with pytest.raises(InputError, match=message):
        read_dataset(**inputs)


def test_read_accepts_directory_and_keyword_overrides_its_file(file, tmp_path):
    file("d\ta document\n", "collection.tsv")
    file("".join(f"q{i} 0 d 1\n" for i in range(20)), "qrels.txt")
    with pytest.raises(InputError, match="--queries is missing"):
        Dataset.read(tmp_path)
    file("".join(f"{query}\t{text}\n" for query, text in QUERIES.items()), "queries.tsv")
    file("q99\td\t1\n", "qrels/test.tsv")

    assert get_split_sizes(Dataset.read(tmp_path)) == (17, 3, 1)
    assert Dataset.read(tmp_path, test_qrels=create_qrels(50, 60)).test == create_qrels(50, 60)


def test_sample_queries_depends_on_ids_and_seed_and_is_prefix_stable():
    ids = list(QUERIES)

    assert sample_queries(ids[::-1], 10, 0) == sample_queries(ids, 30, 0)[:10] != sample_queries(ids, 10, 1)
    assert sorted(sample_queries(ids, None, 0)) == sorted(ids)


def test_read_returns_expected_sizes_for_public_collections(collections):
    scifact, dl19 = Dataset.read(collections / "scifact"), Dataset.read(collections / "trec-dl19")

    assert (len(scifact.corpus), len(scifact.test), len(scifact.train) + len(scifact.dev)) == (5183, 300, 807)
    assert (len(dl19.corpus), sum(get_split_sizes(dl19))) == (10_852, 43)
    vaswani = Dataset.read(collections / "vaswani")
    assert (len(vaswani.corpus), sum(get_split_sizes(vaswani))) == (11_429, 93)
    assert vaswani.corpus.get_texts([1])[0].startswith("an electronic analogue computer for solving")
    for name, count in ("msmarco-triples.tsv", 100), ("query-pos-neg.jsonl", 10):
        assert sum(get_split_sizes(Dataset.read(collections / "formats" / name))) == count
