import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from embedders import save_embedder
from models import save_random_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Dense
from workflows.toy_collection import fit_toy_collection, write_toy_collection

import lcerank
from lcerank import Corpus, Index, Pipeline, Run, evaluate, open_index
from lcerank.cli import main
from lcerank.config.runtime import RuntimeConfig
from lcerank.data import Dataset, write_qrels
from lcerank.errors import DivergedError, InputError
from lcerank.nn.checkpoint import load_checkpoint
from lcerank.nn.embedder import Embedder
from lcerank.retrieval import fusion
from lcerank.retrieval.folds import create_folds
from lcerank.retrieval.registry import RetrieverConfig
from lcerank.retrieval.spec import BuildContext, TrainingLabels
from lcerank.retrieval.tuned_dense import training
from lcerank.retrieval.tuned_dense.config import TunedDenseConfig
from lcerank.retrieval.tuned_dense.pairs import TrainingPairs, collect_positives
from lcerank.retrieval.tuned_dense.task import BiEncoderTask
from lcerank.training.gradient_cache import accumulate_gradients
from lcerank.training.state import TrainingStateStore
from lcerank.workflows.first_stage import FirstStage

# An animal's query shares no word with its positive, and matches only another animal's document.
ANIMALS = ["otter", "falcon", "camel", "tiger", "whale", "rabbit", "spider", "turtle"]
COLORS = ["red", "green", "blue", "yellow", "purple", "orange", "black", "white"]
DOCUMENTS = {animal: f"{COLORS[index]} unlike {ANIMALS[index - 1]}" for index, animal in enumerate(ANIMALS)}
QUERIES = {f"{animal}.{word}": f"{word} {animal}" for word in ("find", "show", "get", "list") for animal in ANIMALS}
QRELS = {query_id: {query_id.partition(".")[0]: 1} for query_id in QUERIES}
TRAIN_QRELS, TEST_QRELS = dict(list(QRELS.items())[:24]), dict(list(QRELS.items())[24:])
PROMPTS = {"prompts": {"query": "Find this: ", "document": "passage: "}}
LABELS = {"train_queries": QUERIES, "qrels": TRAIN_QRELS}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("private-path") / "start")


@pytest.fixture(scope="module")
def index():
    return Index.build(Corpus.from_documents(DOCUMENTS))


def create_trainer(index, model, qrels=TRAIN_QRELS, training_seconds=None, **settings):
    config = TunedDenseConfig(dense_model=model, dense_precision="fp32", **settings)
    context = BuildContext(RuntimeConfig(device="cpu", threads=2), training_seconds=training_seconds)
    return training.BiEncoderTrainer(index, config, TrainingLabels(QUERIES, qrels), context)


def record_steps(monkeypatch):
    """Return a list that receives the batch of each training step."""
    batches = []
    monkeypatch.setattr(BiEncoderTask, "select_inputs", lambda task, batch: batches.append(batch) or batch)
    return batches


@pytest.mark.parametrize("token_capacity", [None, 24], ids=["retained", "gradient-cache"])
def test_gradients_equal_multiple_negatives_ranking_loss(index, tmp_path, token_capacity):
    model = save_embedder(tmp_path, PROMPTS, pooling={"pooling_mode_mean_tokens": True, "include_prompt": False})
    animals, negative_animals = ANIMALS[::2], ANIMALS[1::2]
    task = create_trainer(index, model, {f"{animal}.find": {animal: 1} for animal in animals}).create_task()
    if token_capacity:
        task.model.max_activation_tokens = task.model.micro_batch_tokens = token_capacity
    reference = SentenceTransformer(str(model), device="cpu").eval()
    features = [reference.preprocess([f"find {animal}" for animal in animals], prompt="Find this: ")]
    for column in animals, negative_animals:
        features.append(reference.preprocess([DOCUMENTS[animal] for animal in column], prompt="passage: "))
    expected_loss = MultipleNegativesRankingLoss(reference)(features, None)
    expected_loss.backward()

    loss = accumulate_gradients(task, task.sample_batch(1))

    assert loss.item() == pytest.approx(expected_loss.item(), abs=1e-4)
    config = load_checkpoint(model, per_token_output=True).config
    gradients = {f"bert.{name}": weight.grad for name, weight in reference[0].auto_model.named_parameters()}
    assert gradients["bert.embeddings.word_embeddings.weight"].abs().max() > 0.05
    for name in config.get_weight_shapes():
        if not config.is_head_weight(name):
            expected = torch.cat([gradients[part] for part in config.get_checkpoint_names(name)])
            actual = sum(replica[name].grad for replica in task.model.optimizer.replicas)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, msg=name)


def test_pairs_mask_other_positives_their_copies_and_the_query_text():
    corpus = Corpus.from_documents({"a": "one", "b": "two", "copy": "TWO.", "echo": "first", "c": "three", "d": "four"})
    queries = {"q": "first", "duplicate": "First?", "other": "second"}
    qrels = {"q": {"a": 1, "d": 0}, "duplicate": {"b": 1}, "other": {"c": 1, "absent": 1}}
    run = Run.from_dict({"0": {"copy": 3, "echo": 2, "d": 1}, "1": {"copy": 2, "echo": 1}}).bind(corpus)

    pairs = TrainingPairs.create(corpus, collect_positives(TrainingLabels(queries, qrels)), run)
    rows, targets, mask = pairs.sample_documents(np.arange(3), 3, np.random.default_rng(0))

    ids = np.array(corpus.ids.to_pylist())
    assert [sorted(ids[negatives]) for negatives in pairs.negative_rows] == [["d"], ["copy", "echo"]]
    assert list(ids[rows[targets]]) == ["a", "b", "c"]
    assert [set(ids[rows[row_mask]]) for row_mask in mask] == [{"b", "copy", "echo"}, {"a", "copy", "echo"}, set()]


def test_pairs_use_best_chunk_as_positive_and_exclude_its_siblings():
    corpus = Corpus.from_documents({name: {"text": name, "parent": name[0]} for name in ("a1", "a2", "a3", "b1")})
    run = Run.from_dict({"0": {"b1": 3, "a2": 2, "a3": 1}}).bind(corpus)

    pairs = TrainingPairs.create(corpus, {"query": ["a"]}, run)

    assert (pairs.positive_rows.tolist(), pairs.negative_rows[0].tolist()) == ([1], [3])


def test_loss_is_zero_if_every_other_document_is_a_positive(index, model):
    task = create_trainer(index, model, {"otter.find": dict.fromkeys(DOCUMENTS, 1)}).create_task()

    assert accumulate_gradients(task, task.sample_batch(1)).item() == 0


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "modernbert"])
def test_saved_model_has_same_vectors_in_sentence_transformers(index, tmp_path, model_type):
    start, output = tmp_path / "private-path", tmp_path / "output"
    if model_type == "bert":
        original = SentenceTransformer(str(save_embedder(tmp_path / "base", PROMPTS, modules=())), device="cpu")
        original.append(Dense(64, 16)).save(str(start), create_model_card=False)
    else:
        save_random_model(start, model_type, num_hidden_layers=2)

    create_trainer(index, start, query_prefix="ask: ", dense_learning_rate=1e-3).train_model(output)

    texts = [*DOCUMENTS.values(), "word " * 700]
    embedder, reference = Embedder(output / "model", "fp32"), SentenceTransformer(str(output / "model"), device="cpu")
    vectors = embedder.encode(texts, "ask: ")
    np.testing.assert_allclose(vectors, reference.encode_query(texts), atol=1e-4)
    np.testing.assert_allclose(
        embedder.encode(texts, embedder.modules.document_prefix), reference.encode_document(texts), atol=1e-4
    )
    assert abs(vectors - Embedder(start, "fp32").encode(texts, "ask: ")).max() > 1e-2
    assert not [path for path in output.rglob("*") if path.is_file() and b"private-path" in path.read_bytes()]


def test_training_improves_unseen_queries(index, model):
    def compute_ndcg(name, **settings):
        run = index.search({query_id: QUERIES[query_id] for query_id in TEST_QRELS}, 8, name, **settings)
        return evaluate(TEST_QRELS, run, "nDCG@10").mean["nDCG@10"]

    assert compute_ndcg("dense", dense_model=model) < 0.7
    assert compute_ndcg("dense-tuned", dense_model=model, dense_epochs=40, dense_learning_rate=3e-3, **LABELS) > 0.9


def test_interrupted_training_resumes_with_identical_weights(index, model, tmp_path, monkeypatch):
    def interrupt_third_step(task, batch):
        if len(batches) == 2:
            raise KeyboardInterrupt
        batches.append(batch)
        return batch

    trainer, batches = create_trainer(index, model, dense_batch_size=12), []
    trainer.train_model(tmp_path / "expected")
    monkeypatch.setattr(training, "TrainingStateStore", lambda directory: TrainingStateStore(directory, save_every=2))
    monkeypatch.setattr(BiEncoderTask, "select_inputs", interrupt_third_step)
    with pytest.raises(KeyboardInterrupt):
        trainer.train_model(tmp_path / "resumed")
    resumed_batches = record_steps(monkeypatch)

    trainer.train_model(tmp_path / "resumed")

    assert len(resumed_batches) == 4
    actual, expected = ((tmp_path / name / "model/model.safetensors").read_bytes() for name in ("resumed", "expected"))
    assert actual == expected


def test_expired_deadline_ends_training_after_one_step(index, model, tmp_path, monkeypatch):
    batches = record_steps(monkeypatch)

    create_trainer(index, model, training_seconds=1e-9, dense_epochs=1000).train_model(tmp_path / "output")

    assert len(batches) == 1


def test_divergence_names_the_learning_rate_flag(index, model, tmp_path):
    with pytest.raises(DivergedError, match="--dense-learning-rate"):
        create_trainer(index, model, dense_learning_rate=1e30).train_model(tmp_path / "output")


@pytest.mark.parametrize("name", ["dense-tuned", "hybrid-tuned"])
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({}, "needs labels"),
        (LABELS | {"qrels": {"otter.find": {"otter": 0}}}, "relevant document"),
        (LABELS | {"qrels": {query_id: {"absent": 1} for query_id in QUERIES}}, "in the corpus"),
    ],
)
def test_retriever_rejects_unusable_labels(index, model, name, labels, message):
    with pytest.raises(InputError, match=message):
        index.retriever(name, dense_model=model, **labels)


def test_folds_partition_queries_and_keep_duplicates_together():
    queries, qrels = QUERIES | {"copy": "Find  otter?"}, TRAIN_QRELS | {"copy": {"otter": 1}}

    folds = create_folds(BuildContext(labels=TrainingLabels(queries, qrels), training_seconds=10))

    assert sorted(query_id for fold in folds for query_id in fold.held_out_labels.qrels) == sorted(qrels)
    for context, held_out in folds:
        assert context.labels.qrels.keys() == qrels.keys() - held_out.qrels.keys()
        assert ("copy" in held_out.qrels) == ("otter.find" in held_out.qrels)
        assert context.training_seconds == 5


def test_first_stage_retrieves_training_queries_with_models_that_did_not_train_on_them(index, model):
    # Each animal has one training query, so only memorisation can find its positive.
    qrels = dict(list(QRELS.items())[:8])
    settings = {"dense_model": model, "dense_epochs": 40, "dense_learning_rate": 3e-3}
    stage = FirstStage(Dataset(index.corpus, QUERIES, qrels, {}, {}), "dense-tuned", config=RetrieverConfig(settings))

    cross_fitted_run = stage.search(qrels, 8)

    overfitted_run = index.search(QUERIES, 8, "dense-tuned", qrels=qrels, **settings)
    assert cross_fitted_run.query_ids == list(qrels)
    assert evaluate(qrels, overfitted_run, "nDCG@10").mean["nDCG@10"] == 1
    assert evaluate(qrels, cross_fitted_run, "nDCG@10").mean["nDCG@10"] < 0.7
    assert stage.search(TEST_QRELS, 8).to_dict().keys() == TEST_QRELS.keys()


def test_hybrid_weight_is_fitted_on_queries_that_its_model_did_not_train_on(index, model, monkeypatch):
    calls = []
    monkeypatch.setattr(fusion, "fit_weights", lambda runs, qrels, _: calls.append((runs[1], qrels)) or [0.7, 0.3])

    retriever = index.retriever("hybrid-tuned", dense_model=model, dense_epochs=2, **LABELS)

    ((dense_run, held_out_qrels),) = calls
    other_qrels = {query_id: TRAIN_QRELS[query_id] for query_id in TRAIN_QRELS if query_id not in held_out_qrels}
    queries = {query_id: QUERIES[query_id] for query_id in dense_run.query_ids}
    settings = {"dense_model": model, "dense_epochs": 2, "train_queries": QUERIES}
    assert (retriever.dense_weight, len(held_out_qrels), len(other_qrels)) == (0.3, 12, 12)
    assert dense_run.to_dict() == index.search(queries, 8, "dense-tuned", qrels=other_qrels, **settings).to_dict()
    assert dense_run.to_dict() != retriever.dense.search(queries, 8).to_dict()


def test_search_and_mine_accept_a_tuned_retriever(index, model, tmp_path, capsys):
    index.save(tmp_path / "index")
    write_qrels(TRAIN_QRELS, tmp_path / "qrels.txt")
    lines = (json.dumps({"_id": query_id, "text": text}) for query_id, text in QUERIES.items())
    (tmp_path / "queries.jsonl").write_text("\n".join(lines))
    arguments = ["search", tmp_path / "index", tmp_path / "queries.jsonl", "--qrels", tmp_path / "qrels.txt", "-k", 2]

    exit_code = main([*map(str, arguments), "--retriever", "dense-tuned", "--dense-model", str(model)])
    groups = lcerank.mine(None, TRAIN_QRELS, index.corpus, QUERIES, retriever="hybrid-tuned", dense_model=model)

    assert (exit_code, len(capsys.readouterr().out.splitlines())) == (0, 2 * len(QUERIES))
    assert groups.query_ids == list(TRAIN_QRELS)


@pytest.mark.parametrize("name", ["dense-tuned", "hybrid-tuned"])
def test_moved_fit_output_needs_no_start_model_cache_or_corpus_encoding(model, tmp_path, monkeypatch, name):
    start, moved = shutil.copytree(model, tmp_path / "private-path" / "start"), tmp_path / "moved"
    fit_toy_collection(
        tmp_path / "output", retriever=name, dense_model=start, dense_epochs=1, max_eval_queries=5, depth=20
    )
    expected = Pipeline.load(tmp_path / "output").search("otter alpha")
    (tmp_path / "output").rename(moved)
    shutil.rmtree(start)
    encoded_texts, encode = [], Embedder.encode
    monkeypatch.setenv("LCERANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Embedder, "encode", lambda *args: encoded_texts.extend(args[1]) or encode(*args))

    pipeline = Pipeline.load(moved)

    assert pipeline.search("otter alpha") == expected
    assert encoded_texts == ["otter alpha"]
    assert pipeline.retriever.tag == pipeline.reranker.policy.first_stage
    run = open_index(moved / "index")[0].search(lcerank.read_queries(moved / "runs/queries.jsonl"), 1)
    saved_run = Run.read(moved / "runs/first_stage.trec").to_dict()
    assert all(next(iter(hits)) == next(iter(saved_run[query_id])) for query_id, hits in run.to_dict().items())
    assert not [path for path in (moved / "index").rglob("*.json") if "private-path" in path.read_text()]


def test_fit_gives_the_retriever_a_share_of_its_time_budget(model, tmp_path, monkeypatch):
    train_model = Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr(training, "get_or_train_model", train_model)

    with pytest.raises(KeyboardInterrupt):
        fit_toy_collection(tmp_path / "output", retriever="dense-tuned", dense_model=model, time_budget=200)

    assert train_model.call_args.args[-1].training_seconds == 30


def test_study_evaluates_a_tuned_retriever(model, tmp_path):
    settings = {"max_groups": 4, "max_eval_queries": 6, "depth": 100, "group_size": 2, "seeds": 1, "threads": 1}
    data, reranker = write_toy_collection(tmp_path / "data"), save_random_model(tmp_path / "model", num_hidden_layers=1)

    lcerank.study(
        data,
        output=tmp_path / "study",
        experiment="losses",
        model=reranker,
        retriever="dense-tuned",
        dense_model=model,
        dense_epochs=1,
        **settings,
    )

    assert (
        "dense-tuned (dense_model=start, dense_epochs=1, tuned_model=" in (tmp_path / "study/report.json").read_text()
    )
