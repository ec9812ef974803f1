"""The individual stage commands: index, search, mine, train, rerank and eval."""

import json

import pytest
import pytrec_eval
from workflows.toy_collection import CORPUS, PLAIN_BERT, QUERIES, RERANKER, SPLITS

import lcerank

TEXT_FLAGS = "--corpus data --queries data/queries.jsonl"
MINE_COMMAND = f"mine --run bm25.trec --qrels data/qrels/train.tsv {TEXT_FLAGS}"


def parse_run(text):
    return pytrec_eval.parse_run(text.splitlines())


def test_search_writes_same_run_to_stdout_and_file(indexed_directory, run_cli):
    assert run_cli("search index data/queries.jsonl").stdout == (indexed_directory / "bm25.trec").read_text()


def test_search_applies_depth_and_bm25_parameters(indexed_directory, run_cli):
    default_run = parse_run(run_cli("search index data/queries.jsonl -k 2").stdout)
    binary_run = parse_run(run_cli("search index data/queries.jsonl -k 2 --k1 0 --b 0 --threads 1").stdout)

    assert {len(hits) for hits in default_run.values()} == {2}
    assert max(binary_run["otter.alpha"].values()) > 1.5 * max(default_run["otter.alpha"].values())


def test_index_and_search_apply_language_and_query_likelihood(working_directory, run_cli):
    run_cli("index data -o index --language de")
    expected = lcerank.QueryLikelihood(lcerank.Index.build(lcerank.Corpus.read("data"), language="de"), 7)

    stdout = run_cli("search index data/queries.jsonl --retriever ql --mu 7").stdout

    assert parse_run(stdout) == expected.search(QUERIES).to_dict()


def test_search_tunes_on_queries_from_another_file(indexed_directory, run_cli):
    (indexed_directory / "new.tsv").write_text("new\tthe otter sleeps\n")
    line = "search index new.tsv --retriever bm25-tuned --qrels data/qrels/train.tsv"

    tuned = run_cli(f"{line} --train-queries data/queries.jsonl")

    assert "Tuned BM25 on 175 of 175 training queries: k1=" in tuned.stderr
    assert list(parse_run(tuned.stdout)) == ["new"]
    assert "--train-queries" in run_cli(line, 1).stderr


def test_msmarco_format_has_query_document_and_rank(indexed_directory, run_cli):
    rows = map(str.split, (indexed_directory / "bm25.trec").read_text().splitlines())
    expected = "".join(f"{query}\t{document}\t{rank}\n" for query, _, document, rank, *_ in rows)

    run_cli("search index data/queries.jsonl --format msmarco -o ranking.tsv")

    assert (indexed_directory / "ranking.tsv").read_text() == expected
    assert run_cli("fuse ranking.tsv bm25.trec --format msmarco").stdout == expected


def test_fuse_accepts_or_fits_weights(indexed_directory, run_cli):
    labels = SPLITS["dev"] | SPLITS["test"]
    lcerank.Run.from_dict(labels).write("oracle.trec")

    weighted = run_cli("fuse bm25.trec oracle.trec --weights 1,2 -k 1")
    fitted = run_cli("fuse bm25.trec oracle.trec --dev-qrels data/qrels/dev.tsv -k 1")

    for stdout in weighted.stdout, fitted.stdout:
        assert all(hits.keys() == labels[query].keys() for query, hits in parse_run(stdout).items() if query in labels)
    assert "Run 2 lacks 175 of 250 queries" in weighted.stderr
    assert "Fitted the weights" in fitted.stderr
    assert "comma-separated" in run_cli("fuse bm25.trec oracle.trec --weights half", 2).stderr


def test_rerank_accepts_ensemble_and_windows(indexed_directory, run_cli):
    lcerank.Run.read("bm25.trec").select(["otter.beta"]).write("one.trec")
    ensemble = lcerank.Reranker.load([RERANKER, RERANKER], max_length=12, windows="max")
    expected = ensemble.rerank(lcerank.Run.read("one.trec"), lcerank.Corpus.read("data"), QUERIES).to_dict()

    stdout = run_cli(f"rerank {RERANKER} {RERANKER} --run one.trec {TEXT_FLAGS} --max-length 12 --windows max").stdout

    assert parse_run(stdout)["otter.beta"] == pytest.approx(expected["otter.beta"], abs=1e-5)


def test_eval_agrees_with_trec_eval_for_each_query(indexed_directory, run_cli):
    run = parse_run((indexed_directory / "bm25.trec").read_text())
    expected = pytrec_eval.RelevanceEvaluator(SPLITS["test"], {"ndcg_cut.3"}).evaluate(run)
    expected = {query: values["ndcg_cut_3"] for query, values in expected.items()}

    result = json.loads(run_cli("eval data/qrels/test.tsv bm25.trec -m ndcg@3 --json --per-query").stdout)
    header, *rows = run_cli("eval data/qrels/test.tsv bm25.trec -m nDCG@3 --per-query").stdout.splitlines()

    assert {query: values["nDCG@3"] for query, values in result["per_query"]["bm25"].items()} == pytest.approx(expected)
    assert result["runs"]["bm25"]["nDCG@3"]["mean"] == pytest.approx(sum(expected.values()) / len(expected))
    assert header == "run\tquery\tnDCG@3"
    assert sorted(rows) == sorted(f"bm25\t{query}\t{value:.4f}" for query, value in expected.items())


def test_eval_distinguishes_runs_with_same_file_name(indexed_directory, run_cli):
    run_cli("search index data/queries.jsonl -k 1 -o short/bm25.trec")

    result = json.loads(run_cli("eval data/qrels/test.tsv bm25.trec short/bm25.trec --json").stdout)

    assert [means["R@100"]["mean"] for means in result["runs"].values()] == pytest.approx([1.0, 0.2])


def test_mine_writes_json_lines_for_jsonl_suffix(indexed_directory, run_cli):
    run_cli(f"{MINE_COMMAND} --depth 3 -o groups.jsonl")
    run_cli(f"{MINE_COMMAND} --depth 3 --positives all -o all.jsonl")

    retrieved = [json.loads(line) for line in (indexed_directory / "groups.jsonl").read_text().splitlines()]
    assert len(retrieved) == 3 / 5 * len(SPLITS["train"])
    assert {(len(line["pos"]), len(line["neg"])) for line in retrieved} == {(1, 2)}
    assert len((indexed_directory / "all.jsonl").read_text().splitlines()) == len(SPLITS["train"])


def test_mine_with_retriever_matches_mine_with_its_run(indexed_directory, run_cli):
    inputs = "--qrels data/qrels/train.tsv --corpus data --queries data/queries.jsonl --depth 3"
    run_cli("search index data/queries.jsonl --retriever ql --mu 1 -o ql.trec")
    run_cli(f"mine {inputs} --run ql.trec -o stored.jsonl")
    run_cli(f"mine {inputs} --retriever ql --mu 1 -o searched.jsonl")

    assert (indexed_directory / "searched.jsonl").read_text() == (indexed_directory / "stored.jsonl").read_text()


def test_mine_train_and_rerank_improve_first_stage_run(indexed_directory, run_cli):
    (indexed_directory / "recipe.toml").write_text(f'model = "{RERANKER}"\nlearning_rate = 5e-4\nepochs = 1000\n')
    dev_flags = f"--dev-qrels data/qrels/dev.tsv --dev-run bm25.trec {TEXT_FLAGS}"

    run_cli(f"{MINE_COMMAND} -o groups")
    trained = run_cli(f"train groups -o model --recipe recipe.toml --max-groups 200 {dev_flags}")
    run_cli(f"rerank model --run bm25.trec {TEXT_FLAGS} -o reranked.trec")
    result = json.loads(run_cli("eval data/qrels/test.tsv bm25.trec reranked.trec -m MRR@10 --json").stdout)

    assert "Trained on 200 groups" in trained.stderr
    assert trained.stdout == ""
    assert result["differences"][0]["mean"] > 0.3


def test_train_fits_model_without_head_from_jsonl_groups(indexed_directory, run_cli):
    run_cli(f"{MINE_COMMAND} -o groups.jsonl.gz")
    run_cli(
        f"train groups.jsonl.gz -o model --model {PLAIN_BERT} --loss pointwise --max-groups 200 --learning-rate 1e-3"
    )

    reranker = lcerank.Reranker.load("model")

    # An untrained head ranks the relevant one of five documents first for about a fifth of the queries.
    for query_id, grades in SPLITS["test"].items():
        document_ids = [f"{QUERIES[query_id].split()[0]}-{index}" for index in range(5)]
        (top_hit,) = reranker.rank(QUERIES[query_id], [CORPUS[document_id] for document_id in document_ids], top_k=1)
        assert document_ids[top_hit.index] in grades


def test_rerank_matches_library_on_top_and_preserves_tail(indexed_directory, run_cli):
    first_stage_hits = parse_run((indexed_directory / "bm25.trec").read_text())["otter.beta"]

    stdout = run_cli(f"rerank {RERANKER} --run bm25.trec {TEXT_FLAGS} --depth 3 --precision fp32 --device cpu").stdout

    reranked_hits, top_ids = parse_run(stdout)["otter.beta"], list(first_stage_hits)[:3]
    pairs = [(QUERIES["otter.beta"], CORPUS[document]) for document in top_ids]
    expected = lcerank.Reranker.load(RERANKER, precision="fp32", device="cpu").score(pairs)
    assert [reranked_hits[document] for document in top_ids] == pytest.approx(expected.tolist(), abs=1e-4)
    assert list(reranked_hits)[3:] == list(first_stage_hits)[3:]


def test_adaptive_rerank_warns_when_model_has_no_exit_heads(indexed_directory, run_cli):
    line = f"rerank {RERANKER} --run bm25.trec {TEXT_FLAGS} --depth 2"

    adaptive = run_cli(f"{line} --adaptive")

    assert "no applicable early-exit heads" in adaptive.stderr
    assert adaptive.stdout == run_cli(line).stdout


def test_train_applies_relevance_level_to_graded_table(working_directory, run_cli):
    (working_directory / "graded.csv").write_text(
        "query,text,grade\nwho sleeps,the otter sleeps,2\nwho sleeps,the otter swims,1\n"
    )
    line = f"train graded.csv -o model --model {RERANKER} --max-groups 2"

    assert "1 with no negative" in run_cli(line, 1).stderr
    assert "Trained on 2 groups" in run_cli(f"{line} --relevance-level 2").stderr
