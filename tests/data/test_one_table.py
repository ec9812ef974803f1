import pandas as pd
import pytest

from lcerank.config.data import DataConfig
from lcerank.data import Dataset
from lcerank.data.dataset import split_dataset
from lcerank.data.inputs import read_inputs
from lcerank.errors import InputError

PAIRS = pd.DataFrame({"Question": [f"why {c}" for c in "abcdef"], "Answer": [f"because {c}" for c in "abcdee"]})
EXPECTED = {question: {answer: 1} for question, answer in PAIRS.itertuples(index=False)}


def get_qrels_by_text(dataset, *splits):
    """Return the qrels of `splits` (by default, all) as `{query text: {document text: grade}}`."""
    texts = {record["id"]: record["text"] for record in dataset.corpus.table.to_pylist()}
    labels = (item for split in splits or (dataset.train, dataset.dev, dataset.test) for item in split.items())
    return {dataset.queries[query]: {texts[doc]: grades[doc] for doc in grades} for query, grades in labels}


def test_dataset_reads_text_pairs_and_deduplicates_documents(tmp_path):
    PAIRS.to_csv(tmp_path / "faq.csv")
    PAIRS.to_csv(tmp_path / "faq.tsv", sep="\t", header=False, index=False)

    for source in PAIRS, tmp_path / "faq.csv", str(tmp_path / "faq.tsv"), iter(PAIRS.to_dict("records")):
        dataset = Dataset.read(source)
        assert (get_qrels_by_text(dataset), len(dataset.corpus)) == (EXPECTED, 5)


def test_ids_and_splits_are_independent_of_row_order():
    assert Dataset.read(PAIRS).test == Dataset.read(PAIRS[::-1]).test


def test_dataset_reads_grade_id_and_split_columns():
    rows = [(f"q{i}", f"why {i}", f"d{j}", f"text {j}", (i + j) % 3) for i in range(3) for j in range(3)]
    frame = pd.DataFrame(rows, columns=["qid", "query", "doc_id", "document", "grade"])
    frame["split"] = frame.qid.map({"q0": "train", "q1": "Validation", "q2": "test"})
    frame.loc[0, "grade"] = None
    dataset = Dataset.read(frame)

    assert dataset.train == {"q0": {"d1": 1, "d2": 2}}
    assert (list(dataset.dev), dataset.test) == (["q1"], {"q2": {"d0": 2, "d1": 0, "d2": 1}})


def test_dataset_reads_one_table_per_split(tmp_path):
    PAIRS[:4].to_parquet(tmp_path / "train.parquet")
    PAIRS[4:].to_csv(tmp_path / "test.csv", index=False)

    for dataset in (
        Dataset.read(tmp_path),
        Dataset.read(PAIRS[:4], test_qrels=PAIRS[4:]),
        Dataset.read({"train": PAIRS[:4], "test": PAIRS[4:]}),
    ):
        assert get_qrels_by_text(dataset, dataset.test) == {"why e": {"because e": 1}, "why f": {"because e": 1}}


def test_table_documents_match_corpus_by_id_or_text():
    corpus = {f"d{c}": f"because {c}" for c in "abcdez"}

    for answers in PAIRS.Answer.str.upper(), "d" + PAIRS.Answer.str[-1]:
        dataset = Dataset.read(PAIRS.assign(Answer=answers), corpus=corpus)
        assert (get_qrels_by_text(dataset), len(dataset.corpus)) == (EXPECTED, 6)


def test_dataset_requires_grade_column_when_its_name_is_unknown():
    frame = pd.concat([PAIRS.assign(stars=3), PAIRS.assign(Answer="no idea", stars=0)])

    with pytest.raises(InputError, match=r"the column 'stars' .* could be a judgment"):
        Dataset.read(frame)
    assert get_qrels_by_text(Dataset.read(frame, columns={"grade": "stars"}))["why a"] == {"because a": 3, "no idea": 0}
    assert get_qrels_by_text(Dataset.read(frame, columns={"grade": "none"}))["why a"] == {"because a": 1, "no idea": 1}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (PAIRS.assign(context="c"), "could be 'Answer' or 'context'. The columns are 'Question', 'Answer', 'context'"),
        (PAIRS.set_axis(["Frage", "Antwort"], axis=1), "The columns are 'Frage', 'Antwort'. .* --query-column"),
        (PAIRS.assign(Answer="D12"), "contains ids, not texts"),
        (PAIRS.assign(Question="q1"), "contains the queries' ids"),
        (PAIRS.assign(Question=["why", "", *"abcd"]), "row 2: the query is empty"),
        (PAIRS.assign(qid=1), "row 2: query '1' already has another text"),
        (PAIRS.assign(doc_id=1), "row 2: document '1' already has another text"),
        (PAIRS.assign(split="later"), "row 1: the split 'later'"),
    ],
)
def test_dataset_raises_on_ambiguous_or_invalid_table(table, message):
    with pytest.raises(InputError, match=message):
        Dataset.read(table)


def test_read_inputs_returns_no_splits_for_documents_without_labels(file, tmp_path):
    file("words", "notes/a.md")
    table = file("id,Frage,text\n1,why,words\n", "a.csv")

    assert list(read_inputs(PAIRS, DataConfig()).splits) == ["train"]
    assert "--query-column" in str(read_inputs(table, DataConfig()).table_error)
    for source in tmp_path / "notes", table, {"d": "words"}:
        inputs = read_inputs(source, DataConfig())
        assert (inputs.splits, inputs.queries) == ({}, {})
        qrels = {c: {inputs.corpus.ids[0].as_py(): 1} for c in "xyz"}
        dataset = split_dataset(inputs.with_generated_labels({c: f"what {c}" for c in "xyz"}, qrels, ["generated"]))
        assert get_qrels_by_text(dataset) == {f"what {c}": {"words": 1} for c in "xyz"}
        assert (dataset.has_generated_labels, dataset.notes[0]) == (True, "generated")


def test_dataset_skips_title_and_section_heading_and_reports_each_once(file, capsys):
    rows = "".join(f"{n},{question},{answer}\n" for n, question, answer in PAIRS.itertuples())

    assert (
        get_qrels_by_text(Dataset.read(file(f"FAQ,,\nNo.,Question,Answer\nBilling,,\n{rows}", "faq.csv"))) == EXPECTED
    )
    stderr = capsys.readouterr().err
    assert stderr.count("is a title above the header") == stderr.count("1 of 7 rows") == 1
