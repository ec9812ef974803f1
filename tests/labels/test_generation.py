import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from models import TINY, compute_reference_scores, load_passages
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

from lcerank import BM25, Corpus, Index, Recipe, Run, fit
from lcerank.config.labels import QueryGeneratorConfig
from lcerank.config.runtime import RuntimeConfig
from lcerank.errors import InputError
from lcerank.labels.excerpts import sample_excerpts
from lcerank.labels.generation import generate_labels
from lcerank.labels.query_generation import filter_queries, generate_queries
from lcerank.labels.source import LabellingTask, LabelSource, Provenance
from lcerank.workflows.fit.label_defaults import apply_label_defaults

RECIPE = Recipe(model=TINY, max_groups=40)


@pytest.fixture(scope="module")
def corpus():
    return Corpus.from_documents({f"d{i}": " ".join(passage) for i, passage in enumerate(load_passages())})


def generate_with_endpoint(corpus, endpoint, recipe=RECIPE, **options):
    return generate_labels(
        corpus, {}, recipe, QueryGeneratorConfig(writer=endpoint.url, writer_model="writer"), **options
    )


def test_endpoint_generates_each_query_once_using_only_writer_key(corpus, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other-key")
    monkeypatch.setenv("LCERANK_WRITER_KEY", "writer-key")
    endpoint.statuses += [429, 503]
    labels = generate_with_endpoint(corpus, endpoint)

    assert len(labels.queries) > 50
    for query_id, text in labels.queries.items():
        assert text in " ".join(corpus.get_texts(corpus.get_rows(labels.qrels[query_id]))[0].split())
    assert {(request.path, request.headers["Authorization"], request.model) for request in endpoint.requests} == {
        ("/v1/chat/completions", "Bearer writer-key", "writer")
    }
    assert "model-made" in labels.note
    assert labels.provenance[:2] == (LabelSource.QUERY_GENERATION, ("writer",))
    assert generate_with_endpoint(corpus, endpoint) == labels
    assert len(endpoint.requests) == len({text for _, text in sample_excerpts(corpus, 100, 0)}) + 2


def test_invalid_writer_key_is_rejected_without_being_quoted(corpus, endpoint, monkeypatch):
    monkeypatch.setenv("LCERANK_WRITER_KEY", "“secret”")
    with pytest.raises(InputError, match="LCERANK_WRITER_KEY contains a line break or a non-ASCII") as error:
        generate_with_endpoint(corpus, endpoint)
    assert "secret" not in str(error.value)
    assert not endpoint.requests


@pytest.mark.parametrize(
    ("source", "settings", "expected"),
    [
        (LabelSource.QUERY_GENERATION, {}, {"start_weight": 0.5}),
        (LabelSource.QUERY_GENERATION, {"start_weight": 0.0}, {"start_weight": 0.0}),
        (LabelSource.TEACHER_JUDGE, {}, {"teacher": "judge"}),
    ],
)
def test_label_defaults_follow_provenance_unless_set(source, settings, expected):
    assert apply_label_defaults(Recipe(**settings), Provenance(source, ("judge",))) == Recipe(**expected)


def test_local_writer_cache_is_invalidated_when_model_changes(corpus, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(TINY)
    tokenizer.save_pretrained(tmp_path)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": len(tokenizer)}

    task = LabellingTask(corpus, 20, runtime=RuntimeConfig(device="cpu", threads=1))

    def get_error_with_first_query():
        with pytest.raises(InputError, match="the first was") as error:
            generate_queries(task, QueryGeneratorConfig(writer_model=tmp_path))
        return str(error.value)

    messages = []
    for word in "otters", "kettles":  # A random model that can emit only one word.
        model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
        model.generation_config.forced_bos_token_id = tokenizer.encode(word)[1]
        model.generation_config.eos_token_id = tokenizer.encode(word)[1]
        model.save_pretrained(tmp_path)
        messages.append(get_error_with_first_query())
    assert "otter" in messages[0]
    assert "kettle" in messages[1]


def test_generation_stops_after_first_batch_when_out_of_time(corpus, endpoint):
    labels = generate_with_endpoint(corpus, endpoint, Recipe(max_groups=300), is_out_of_time=lambda: True)

    assert "wrote 128 queries" in labels.note
    assert len(endpoint.requests) <= 128


@pytest.mark.parametrize(
    ("stage", "message"),
    [({"retriever": "bm52"}, "Unknown retriever"), ({"run": Run.from_dict({})}, "Pass --queries")],
)
def test_fit_rejects_invalid_first_stage_before_generating_queries(corpus, endpoint, tmp_path, stage, message):
    with pytest.raises(InputError, match=message):
        fit(corpus=corpus, output=tmp_path / "out", writer=endpoint.url, writer_model="writer", **stage)
    assert not endpoint.requests


def test_filter_queries_drops_duplicate_vague_and_empty_queries():
    corpus = Corpus.from_documents({"a": "kettles boil water", "b": "ovens bake bread", "c": "Ovens bake  bread"})
    generated = [
        ("Do kettles boil?", 0),
        ("water or bread", 0),
        ("Water or bread?", 1),
        ("what do ovens bake", 1),
        ("what do ovens bake", 2),
        ("What does the passage say of ovens?", 1),
        ("who is he", 0),
        ("", 1),
    ]
    queries, rows = zip(*generated, strict=True)
    task = LabellingTask(corpus, 8)
    assert filter_queries(task, list(queries), np.array(rows)) == [0, 3]


@given(st.lists(st.text("ab .。\n", max_size=600), min_size=1, max_size=8), st.integers(1, 30))
def test_sample_excerpts_covers_documents_before_repeating_one(texts, count):
    texts = [f"A document that has a first sentence. {text}" for text in texts]
    excerpts = sample_excerpts(Corpus.from_documents(dict(enumerate(texts))), count, 0)

    assert all(text in " ".join(texts[row].split()) for row, text in excerpts)
    assert len({row for row, _ in excerpts}) == min(count, len(texts))


def test_teacher_labels_match_transformers_scores(corpus):
    queries = {f"q{i}": question for i, (question, _) in enumerate(load_passages()[:6])}
    labels = generate_labels(corpus, queries, RECIPE.replace(teacher=TINY), QueryGeneratorConfig())

    for query, hits in BM25(Index.build(corpus)).search(queries, 10).to_dict().items():
        scores = compute_reference_scores(
            TINY, [(queries[query], text) for text in corpus.get_texts(corpus.get_rows(hits))]
        )
        assert set(labels.qrels[query]) == set(np.array(list(hits))[scores >= scores.max() - 0.5])
    assert "model-made" in labels.note
    assert labels.provenance == Provenance(LabelSource.TEACHER_JUDGE, (TINY,))


@pytest.mark.slow
def test_default_writer_generates_questions_and_rejects_unsupported_language(corpus):
    labels = generate_labels(corpus, {}, RECIPE, QueryGeneratorConfig())
    assert sum(query.endswith("?") for query in labels.queries.values()) > 30

    chinese_corpus = Corpus.from_documents({i: f"重排序模型{i}，读取查询，和文档。" * 9 for i in range(30)})
    with pytest.raises(InputError, match="does not cover the documents' language"):
        generate_labels(chinese_corpus, {}, RECIPE, QueryGeneratorConfig())
