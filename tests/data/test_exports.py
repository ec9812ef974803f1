"""Label tables in the forms that other tools export. Each is read with the right grades, or refused with the flag."""

import json
import re
import shlex

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lcerank.cli.parser import build_parser
from lcerank.config.data import DataConfig, ReadOptions
from lcerank.data import Dataset, Groups, Run, read_qrels, read_queries
from lcerank.data.inputs import read_inputs
from lcerank.data.labels import read_labels
from lcerank.errors import InputError

PLANTS = ["basil", "fern", "ivy", "mint", "orchid", "rose", "sage", "tulip"]
QUERIES = [f"how often to water {plant}" for plant in PLANTS]
POSITIVES = [f"Water {plant} when the soil is dry." for plant in PLANTS]
NEGATIVES = [f"Our {plant} pots come in three sizes." for plant in PLANTS]
TRIPLES = list(zip(QUERIES, POSITIVES, NEGATIVES, strict=True))
PAIRS = pd.DataFrame({"question": QUERIES, "answer": POSITIVES})
# Each query's positive, then its negative.
GRADED = pd.DataFrame([(query, text) for query, *texts in TRIPLES for text in texts], columns=["query", "document"])
UNGRADED = {query: {positive: 1} for query, positive, _ in TRIPLES}


def alternate(*values):
    return list(values) * (len(GRADED) // len(values))


def expect_grades(positive_grade=1, negative_grade=0):
    return {query: {positive: positive_grade, negative: negative_grade} for query, positive, negative in TRIPLES}


def read_grades(source, **read_options):
    """Return `{query text: {document text: grade}}` for all splits."""
    inputs = read_inputs(source, DataConfig(**read_options), require_labels=True)
    texts = {record["id"]: record["text"] or record["title"] for record in inputs.corpus.table.to_pylist()}
    qrels = (item for split in inputs.splits.values() for item in split.items())
    return {inputs.queries[query]: {texts[doc]: grade for doc, grade in grades.items()} for query, grades in qrels}


def parse_advised_flags(error):
    """Return the read options for the first flags that `error` advises, parsed by the real command line."""
    flags = re.search(r"(?:pass|with) (--grade-.*?)(?:;|, where)", str(error))[1]
    arguments = vars(build_parser().parse_args(["check", *shlex.split(flags)]))
    return {name: arguments[name] for name in DataConfig.get_setting_names() if name in arguments}


def to_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def to_csv(frame):
    return frame.to_csv(index=False)


READABLE_EXPORTS = {
    "ragas-test-set.csv": (
        to_csv(
            pd.DataFrame(
                {
                    "user_input": QUERIES,
                    "reference_contexts": [[text] for text in POSITIVES],
                    "reference": [f"About once a week for {plant}." for plant in PLANTS],
                    "synthesizer_name": ["single_hop", "multi_hop"] * 4,
                }
            )
        ),
        UNGRADED,
    ),
    "ragas-evaluation.jsonl": (
        to_json_lines(
            {"user_input": q, "retrieved_contexts": [n], "reference_contexts": [p], "response": f"I would say: {p}"}
            for q, p, n in TRIPLES
        ),
        UNGRADED,
    ),
    "rag-log.jsonl": (
        to_json_lines({"question": q, "answer": f"Reply to {q}", "contexts": [p]} for q, p, _ in TRIPLES),
        UNGRADED,
    ),
    "deepeval-goldens.json": (
        json.dumps(
            [
                {"input": f"{q}?", "actual_output": None, "expected_output": "Weekly.", "context": [p]}
                for q, p, _ in TRIPLES
            ]
        ),
        {f"{query}?": grades for query, grades in UNGRADED.items()},
    ),
    "langsmith.jsonl": (
        to_json_lines(
            {"inputs": {"question": q}, "outputs": {"answer": p}, "metadata": {"dataset_split": ["base"]}}
            for q, p, _ in TRIPLES
        ),
        UNGRADED,
    ),
    "langsmith.csv": (to_csv(PAIRS.set_axis(["input_question", "output_answer"], axis=1)), UNGRADED),
    "argilla.json": (
        json.dumps(
            [
                {
                    "id": f"a{index}",
                    "status": "completed",
                    "fields": {"query": query, "document": text},
                    "responses": {"relevance": [{"value": "no" if index % 2 else "yes", "user_id": "u1"}]},
                    "suggestions": {"relevance": {"value": "yes", "score": 0.5}},
                }
                for index, query, text in GRADED.itertuples()
            ]
        ),
        expect_grades(),
    ),
    "argilla-flat.csv": (
        to_csv(
            GRADED.assign(
                **{
                    "label.responses": alternate([1, 1, 0], [0, 1, 0]),
                    "label.responses.status": alternate(["submitted"] * 3),
                    "label.suggestion": alternate(0, 1),
                }
            )
        ),
        expect_grades(),
    ),
    "google-forms.csv": (
        to_csv(
            pd.DataFrame(
                {
                    "Timestamp": [f"2024/03/0{day} 9:15:02 AM GMT" for day in range(1, 9)],
                    "Name": ["Ann", "Bo"] * 4,
                    "What did the visitor ask?": QUERIES,
                    "What did you reply?": POSITIVES,
                }
            )
        ),
        UNGRADED,
    ),
    "survey.csv": (
        to_csv(PAIRS.set_axis(["What was the caller's question?", "How did you help?"], axis=1)),
        UNGRADED,
    ),
    "zendesk-tickets.csv": (
        to_csv(
            PAIRS.set_axis(["Customer question", "Agent reply"], axis=1).assign(
                **{
                    "Ticket ID": [911, 402, 733, 18, 56, 301, 77, 240],
                    "Status": ["Solved", "Closed"] * 4,
                    "Priority": ["Low", "Normal", "High", "Urgent"] * 2,
                    "Group": ["Sales", "Care"] * 4,
                    "Created at": "2024-03-01 10:00",
                }
            )
        ),
        UNGRADED,
    ),
    "faq-with-metadata.csv": (
        to_csv(PAIRS.assign(Category=["Herbs", "Flowers"] * 4, Views=range(70, 150, 10), Published=[True, False] * 4)),
        UNGRADED,
    ),
    "harmless-columns.csv": (
        to_csv(PAIRS.assign(color=["red", "green", "blue", "black"] * 2, author="Ann", views=0, is_impossible=0)),
        UNGRADED,
    ),
    "qualtrics.csv": (
        'question,answer\nType the request,Type the solution\n"{""ImportId"":""QID1""}","{""ImportId"":""QID2""}"\n'
        + PAIRS.to_csv(index=False, header=False),
        UNGRADED,
    ),
    "survey-monkey.csv": (
        "Respondent ID,question,answer\n,Open-Ended Response,Open-Ended Response\n" + PAIRS.to_csv(header=False),
        UNGRADED,
    ),
    "plural-headers.csv": (to_csv(PAIRS.set_axis(["Questions", "Answers"], axis=1)), UNGRADED),
    "pandas-shuffled-index.csv": (PAIRS.sample(frac=1, random_state=0).to_csv(), UNGRADED),
    "pandas-saved-twice.csv": (PAIRS.assign(**{"Unnamed: 0": [3, 1, 4, 0, 5, 9, 2, 6]}).to_csv(), UNGRADED),
    "pandas-without-names.csv": (to_csv(GRADED.assign(x=alternate(1, 0)).set_axis(range(3), axis=1)), expect_grades()),
    "python-lists.csv": (
        to_csv(pd.DataFrame({"query": QUERIES, "passages": [texts for _, *texts in TRIPLES], "labels": [[2, 0]] * 8})),
        expect_grades(2),
    ),
    "json-arrays.csv": (
        to_csv(pd.DataFrame({"question": QUERIES, "context": [json.dumps(texts) for _, *texts in TRIPLES]})),
        expect_grades(1, 1),
    ),
    "numpy-arrays.csv": (
        to_csv(
            pd.DataFrame(
                {
                    "query": QUERIES,
                    "docs": [np.array(texts) for _, *texts in TRIPLES],
                    "labels": [np.array([1, 0])] * 8,
                }
            )
        ),
        expect_grades(),
    ),
    "hugging-face-ms-marco.jsonl": (
        to_json_lines(
            {
                "answers": ["Weekly, in most homes."],
                "passages": {"is_selected": [1, 0], "passage_text": [p, n], "url": ["http://a", "http://b"]},
                "query": q,
                "query_id": index,
                "query_type": "numeric",
            }
            for index, (q, p, n) in enumerate(TRIPLES)
        ),
        expect_grades(),
    ),
    "hugging-face-wiki-qa.csv": (
        to_csv(GRADED.set_axis(["question", "answer"], axis=1).assign(document_title="Plants", label=alternate(1, 0))),
        expect_grades(),
    ),
    "quora.csv": (
        to_csv(
            GRADED.set_axis(["question1", "question2"], axis=1).assign(qid1=range(16), is_duplicate=alternate(1, 0))
        ),
        expect_grades(),
    ),
    "numbered-header.csv": (
        to_csv(GRADED.set_axis(["sentence_1", "sentence_2"], axis=1).assign(similar=alternate(1, 0))),
        expect_grades(),
    ),
    "dpr.json": (
        json.dumps(
            [
                {
                    "question": q,
                    "answers": ["weekly"],
                    "positive_ctxs": [{"text": p, "score": 1000}],
                    "negative_ctxs": [],
                    "hard_negative_ctxs": [{"text": n, "score": 14.2}],
                }
                for q, p, n in TRIPLES
            ]
        ),
        expect_grades(),
    ),
    "flag-embedding.jsonl": (
        to_json_lines(
            {"query": q, "pos": [p], "neg": [n], "pos_scores": [len(q)], "neg_scores": [0.5], "prompt": "Find it."}
            for q, p, n in TRIPLES
        ),
        expect_grades(),
    ),
    "preferences.jsonl": (
        to_json_lines({"prompt": q, "chosen": p, "rejected": n} for q, p, n in TRIPLES),
        expect_grades(),
    ),
    "graded-objects.jsonl": (
        to_json_lines(
            {"query": q, "documents": [{"content": p, "relevance": 3}, {"content": n, "relevance": 0}]}
            for q, p, n in TRIPLES
        ),
        expect_grades(3),
    ),
    "label-omitted-when-unjudged.jsonl": (
        to_json_lines(
            record for q, p, n in TRIPLES for record in ({"query": q, "text": n}, {"query": q, "text": p, "label": 1})
        ),
        UNGRADED,
    ),
    "quepid-detailed.csv": (
        to_csv(GRADED.set_axis(["query", "name"], axis=1).assign(docid=range(16), about="", rating=alternate(3, 0))),
        expect_grades(3),
    ),
    "stars-beside-judgments.csv": (
        to_csv(GRADED.assign(rating=alternate(1, 5), human_label=alternate(1, 0))),
        expect_grades(),
    ),
    "three-raters.csv": (
        to_csv(pd.concat([GRADED.assign(rater=f"r{n}", grade=alternate(n + 1, n // 2)) for n in range(3)])),
        expect_grades(2),
    ),
    "correctness.csv": (to_csv(GRADED.assign(is_correct=alternate(True, False))), expect_grades()),
    "counts-and-timestamps.csv": (
        to_csv(
            PAIRS.assign(
                view_count=[3, 90] * 4, Sprache=["de", "en"] * 4, posted=range(17 * 10**8, 18 * 10**8, 125 * 10**5)
            )
        ),
        UNGRADED,
    ),
    "ms-marco-objects.jsonl": (
        to_json_lines(
            {
                "query": q,
                "answers": ["Weekly, in most homes."],
                "passages": [
                    {"is_selected": grade, "passage_text": text, "url": "http://a"} for grade, text in ((0, n), (1, p))
                ],
            }
            for q, p, n in TRIPLES
        ),
        expect_grades(),
    ),
    "teacher-margins.jsonl": (
        to_json_lines({"query": q, "positive": p, "negative": n, "label": len(q) + 0.5} for q, p, n in TRIPLES),
        expect_grades(),
    ),
    "generated-answer-and-evidence.csv": (
        to_csv(pd.DataFrame({"question": QUERIES, "generated_answer": NEGATIVES, "evidence": POSITIVES})),
        UNGRADED,
    ),
    "header-numbered-from-one.csv": (to_csv(PAIRS.set_axis([1, 2], axis=1)), UNGRADED),
    "localized-error-cells.csv": (to_csv(PAIRS) + "why,#NV\nwho,Err:502\n", UNGRADED),
    "graded-candidates.jsonl": (
        to_json_lines({"query": q, "candidates": texts, "labels": [1, 0]} for q, *texts in TRIPLES),
        expect_grades(),
    ),
    "comma-separated-grades.jsonl": (
        to_json_lines({"query": q, "passages": texts, "relevance": "1,0"} for q, *texts in TRIPLES),
        expect_grades(),
    ),
    "questions-per-passage.jsonl": (
        to_json_lines({"passage": p, "questions": [q, f"{q} indoors"]} for q, p, _ in TRIPLES),
        UNGRADED | {f"{query} indoors": grades for query, grades in UNGRADED.items()},
    ),
    "codes-that-spell-grades.csv": (to_csv(PAIRS.assign(language=["ja", "en"] * 4, size=["S", "L"] * 4)), UNGRADED),
    "headerless-words.tsv": (
        GRADED.assign(x=alternate("relevant", "irrelevant")).to_csv(index=False, header=False, sep="\t"),
        expect_grades(),
    ),
}


@pytest.mark.parametrize("name", READABLE_EXPORTS)
def test_read_inputs_gives_the_right_grades_for_an_export(file, name):
    content, expected = READABLE_EXPORTS[name]

    assert read_grades(file(content, name)) == expected


ESCI = GRADED.set_axis(["query", "product_title"], axis=1).assign(
    example_id=range(16), product_id=[f"B{n:04}" for n in range(16)], product_locale="us", small_version=1
)
REFUSED_EXPORTS = {  # The table, the column that the refusal names, and the grades under the advised flags.
    "esci-letters": (ESCI.assign(esci_label=alternate("E", "I")), "esci_label", expect_grades(2)),
    "wands-words": (GRADED.assign(label=alternate("Exact", "Irrelevant")), "label", expect_grades(2)),
    "unknown-name": (GRADED.assign(Urteil=alternate("good", "bad")), "Urteil", expect_grades()),
    "fractions": (GRADED.assign(cosine=np.array(alternate(0.9, 0.1)) + np.arange(16) / 500), "cosine", expect_grades()),
    "fractional-score": (GRADED.assign(score=alternate(0.8, 0.2)), "score", expect_grades()),
    "words-under-a-metadata-name": (GRADED.assign(type=alternate("positive", "negative")), "type", expect_grades()),
    "quepid-book": (GRADED.assign(**{"Judge 1": alternate(3, 0)}), "Judge 1", expect_grades(3)),
    "ticks": (GRADED.assign(keep=alternate("x", "")), "keep", UNGRADED),
    "click-log": (GRADED.assign(position=alternate(2, 1), clicked=alternate(1, 0)), "clicked", expect_grades()),
    "thumbs": (GRADED.assign(feedback=alternate("👍", "👎")), "feedback", expect_grades()),
    "priority": (GRADED.assign(priority=alternate("High", "Low")), "priority", expect_grades(2)),
    "traffic-lights": (GRADED.assign(color=alternate("green", "red")), "color", expect_grades(2)),
    "numeric-category": (GRADED.assign(category=alternate(2, 0)), "category", expect_grades(2)),
    "negative-flag": (GRADED.assign(is_negative=alternate(0, 1)), "is_negative", expect_grades()),
    "negative-booleans": (GRADED.assign(negative=alternate(False, True)), "negative", expect_grades()),
    "negated-name": (GRADED.assign(irrelevant=alternate("no", "yes")), "irrelevant", expect_grades()),
    "positive-flag": (GRADED.assign(positive=alternate(1, 0)), "positive", expect_grades()),
    "label-id": (GRADED.assign(label_id=alternate(2, 0)), "label_id", expect_grades(2)),
    "empty-header-cell": (GRADED.assign(**{"": alternate(1, 0)}), "column 3", expect_grades()),
    "german-note": (GRADED.assign(Note=alternate(3, 0)), "Note", expect_grades(3)),
    "dwell-time": (GRADED.assign(dwell_time=alternate(45, 0)), "dwell_time", expect_grades(45)),
    "form-question": (GRADED.assign(**{"Helps the user?": alternate(3, 0)}), "Helps the user", expect_grades(3)),
    "selected-text": (
        pd.DataFrame({"query": QUERIES, "passages": [[n, p] for _, p, n in TRIPLES], "best": POSITIVES}),
        "best",
        expect_grades(),
    ),
    "selected-id": (
        pd.DataFrame(
            [(q, [{"id": f"n {q}", "text": n}, {"id": f"p {q}", "text": p}], f"p {q}") for q, p, n in TRIPLES],
            columns=["query", "documents", "gold_id"],
        ),
        "gold_id",
        expect_grades(),
    ),
    "musique": (
        pd.DataFrame(
            [
                (
                    q,
                    "weekly",
                    [{"title": "Care", "paragraph_text": text, "is_supporting": text == p} for text in (p, n)],
                )
                for q, p, n in TRIPLES
            ],
            columns=["question", "answer", "paragraphs"],
        ),
        "is_supporting",
        expect_grades(),
    ),
    "key-of-listed-objects": (
        pd.DataFrame(
            [(q, [{"text": p, "y": 1}, {"text": n, "y": 0}]) for q, p, n in TRIPLES], columns=["query", "docs"]
        ),
        "y",
        expect_grades(),
    ),
    "parallel-list": (
        pd.DataFrame({"query": QUERIES, "texts": [texts for _, *texts in TRIPLES], "targets": [[1, 0]] * 8}),
        "targets",
        expect_grades(),
    ),
}


@pytest.mark.parametrize("name", REFUSED_EXPORTS)
def test_read_inputs_refuses_unclear_grades_and_prints_flags_that_read_them(file, name):
    frame, column, expected = REFUSED_EXPORTS[name]
    path = file(to_csv(frame), "labels.csv")

    with pytest.raises(InputError, match=f"column '{column}\\??'") as refusal:
        read_grades(path)
    assert read_grades(path, **parse_advised_flags(refusal.value)) == expected


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (PAIRS.assign(ok=[1, 0] * 4), "'ok' .* could be a judgment"),
        (PAIRS.rename(columns={"answer": "positive"}).assign(ok=[1, 0] * 4), "'ok' .* could be a judgment"),
        (
            [{"query": q, "passages": texts, "label": 1} for q, *texts in TRIPLES],
            "one 'label', which could be an index",
        ),
        ([{"query": q, "passages": texts, "gold_index": 1} for q, *texts in TRIPLES], "'gold_index' .* the index"),
        (GRADED.assign(source=alternate("gold", "bm25")), "'source' .* could be a judgment"),
        (PAIRS.assign(source_text=NEGATIVES), "could be 'source_text' or 'answer'"),
        (PAIRS.assign(answer_2=NEGATIVES), "could be 'answer_2' or 'answer'"),
        ([{"query": q, "results": texts} for q, *texts in TRIPLES], "'results' may hold search results"),
        (GRADED.assign(comment=alternate("spot on", "off")), "'comment' .* could be a judgment"),
        (GRADED.assign(review=alternate(*(f"{'x' * 50} {end}" for end in "ab"))), "'review' .* could be a judgment"),
        (PAIRS.assign(status=["richtig", "falsch"] * 4), "'status' .* could be a judgment"),
        (PAIRS.assign(level=["high", "low"] * 4), "'level' .* could be a judgment"),
        (PAIRS.assign(group=["yes", "no"] * 4), "'group' .* could be a judgment"),
        (PAIRS.assign(group=[1, 0] * 4), "'group' .* could be a judgment"),
        (PAIRS.assign(ok=0), "'ok' .* could be a judgment"),
        (PAIRS.assign(tag="irrelevant"), "'tag' .* could be a judgment"),
        (
            pd.DataFrame(TRIPLES, columns=["query", "positive", "negative"]).assign(label=[1, 0] * 4),
            "'label' .* could select the preferred text",
        ),
        (PAIRS.assign(grade=None), "every grade is empty"),
        (PAIRS.assign(rating=[None, 5, 4, None] * 2), "'rating' .* each query has one document"),
        (PAIRS.assign(label=range(8)), "'label' .* each query has one document"),
        (GRADED.assign(rank=alternate(1, 2)), "'rank' ranks each query's documents"),
        (GRADED.assign(score=range(80, 96)), "'score' .* over 11 distinct values"),
        (GRADED.assign(rating=alternate(4, 5), ok=alternate(1, 0)), "could be 'rating' .* 'ok'"),
        (PAIRS.assign(retrieved_contexts=[[text] for text in NEGATIVES]), "could be 'retrieved_contexts' or 'answer'"),
        (PAIRS.assign(ground_truth=NEGATIVES), "could be 'ground_truth' or 'answer'"),
        (pd.concat([PAIRS.assign(ok=1)] * 40 + [PAIRS.assign(ok=0)]), "'ok' .* could be a judgment"),
        (pd.concat([PAIRS.assign(part="train")] * 40 + [PAIRS.assign(part="test")]), "'part' .* could be the split"),
    ],
)
def test_read_inputs_refuses_a_table_with_evidence_that_it_would_ignore(frame, message):
    with pytest.raises(InputError, match=message):
        read_grades(frame)


def test_read_inputs_never_advises_or_accepts_a_rank_as_the_grade():
    clicks = GRADED.assign(position=alternate(1, 2), clicked=alternate(0, 1))

    with pytest.raises(InputError) as refusal:
        read_grades(clicks)
    assert "position" not in str(refusal.value)
    with pytest.raises(InputError, match="'position' is a rank"):
        read_grades(clicks, columns={"grade": "position"})


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.text("bcdfghjklmpqvwz", min_size=5, max_size=9),
    st.sampled_from([(1, 0), (3, 1), (0.7, 0.2), (True, False), ("gut", "schlecht"), ("A", "D"), ("✓", "✗")]),
    st.permutations(range(len(GRADED))),
)
def test_read_inputs_refuses_judgments_under_any_unknown_name_in_any_row_order(name, labels, order):
    frame = GRADED.assign(**{name: alternate(*labels)}).iloc[order]

    with pytest.raises(InputError, match=f"'{name}'"):
        read_grades(frame)
    assert read_grades(frame, ignore_columns=[name]) == expect_grades(1, 1)
    assert read_grades(frame, columns={"grade": name}, grade_map={labels[0]: 2, labels[1]: 0}) == expect_grades(2)


def test_read_inputs_treats_spreadsheet_errors_as_empty_cells(tmp_path):
    book = openpyxl.Workbook()
    for row in ["question", "answer"], *PAIRS.values.tolist(), ["why", "#N/A"], ["who", "#REF!"]:
        book.active.append(row)
    book.save(tmp_path / "faq.xlsx")

    assert read_grades(tmp_path / "faq.xlsx") == UNGRADED


def test_header_option_settles_a_first_row_that_could_be_either(file):
    path = file("Hours,Nine to five\nParking,Behind the shop\n", "faq.csv")

    with pytest.raises(InputError, match="--header no"):
        read_grades(path)
    assert read_grades(path, header="no") == {"Hours": {"Nine to five": 1}, "Parking": {"Behind the shop": 1}}
    assert read_grades(path, header="yes", columns={"query": "1", "text": "2"}) == {"Parking": {"Behind the shop": 1}}


@pytest.mark.parametrize("document_column", ["product_id", "asin", "Artikel"])
def test_read_qrels_does_not_take_a_row_number_for_the_document_id(file, document_column):
    path = file(f"id\tquery_id\t{document_column}\tlabel\n0\t7\t31\t2\n1\t7\t30\t0\n2\t8\t35\t1\n")

    if document_column == "Artikel":
        with pytest.raises(InputError, match="could be 'Artikel' or 'id'"):
            read_qrels(path)
    else:
        assert read_qrels(path) == {"7": {"31": 2, "30": 0}, "8": {"35": 1}}


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.txt", " "), ("a.csv", ",")])
@pytest.mark.parametrize("rows", ["q1 a7 2 1\nq1 b7 0 1\n", "q1 a7 2 ann\nq1 b7 0 ann\n"])
def test_read_qrels_refuses_four_columns_that_are_not_trec(file, name, separator, rows):
    path = file(rows.replace(" ", separator), name)

    with pytest.raises(InputError, match="--grade-column 3"):
        read_qrels(path)
    assert read_qrels(path, {"grade": "3"}) == {"q1": {"a7": 2, "b7": 0}}


def test_read_qrels_skips_a_query_without_ratings_and_reads_lists_of_ids(file):
    assert read_qrels(file("query,docid,rating\nfern,a,3\ncactus,,\n", "a.csv")) == {"fern": {"a": 3}}
    assert read_qrels([{"qid": 1, "relevant_docs": ["a", "b"]}]) == {"1": {"a": 1, "b": 1}}
    assert read_qrels(file("1 0 a Exact\n1 0 b 0.2\n"), grade_map="exact=2,0.20=0") == {"1": {"a": 2, "b": 0}}


@pytest.mark.parametrize("table_with_split", ["queries", "qrels"])
@pytest.mark.parametrize("column", ["split", "subset"])
def test_dataset_read_keeps_the_splits_of_a_split_column(table_with_split, column):
    query_ids = [f"q{n}" for n in range(8)]
    tables = {
        "queries": pd.DataFrame({"qid": query_ids, "query": QUERIES}),
        "qrels": pd.DataFrame({"qid": query_ids, "docid": "d", "grade": 1}),
    }
    tables[table_with_split][column] = ["test"] * 2 + ["validation"] * 2 + ["train"] * 4

    dataset = Dataset.read(corpus={"d": "a document"}, **tables)

    assert (list(dataset.test), list(dataset.dev), list(dataset.train)) == (["q0", "q1"], ["q2", "q3"], query_ids[4:])
    assert not dataset.has_generated_labels


@pytest.mark.parametrize("columns", [None, {"id": "plant_id", "text": "care"}])
def test_column_flags_apply_only_to_the_files_that_have_the_column(columns):
    catalogue = pd.DataFrame({"id": range(16), "plant_id": range(1, 17), "title": "Plant", "care": GRADED.document})
    judgments = pd.DataFrame({"query": GRADED["query"], "plant_id": range(1, 17), "grade": alternate(2, 0)})

    assert read_grades(None, corpus=catalogue, qrels=judgments, columns=columns) == expect_grades(2)
    with pytest.raises(InputError, match="no column is 'cure'"):
        read_grades(None, corpus=catalogue, qrels=judgments, columns={"text": "cure"})


def test_read_inputs_reads_the_three_files_of_wands(file):
    tables = {
        "corpus": pd.DataFrame(
            {"product_id": range(16), "product_name": "Pot", "product_description": GRADED.document, "rating_count": 3}
        ),
        "queries": pd.DataFrame({"query_id": range(8), "query": QUERIES, "query_class": "Plants"}),
        "qrels": pd.DataFrame(
            {"id": range(16), "query_id": np.arange(16)[::-1] // 2, "product_id": range(15, -1, -1)}
        ).assign(label=alternate("Irrelevant", "Exact")),
    }
    paths = {part: file(table.to_csv(index=False, sep="\t"), f"{part}.csv") for part, table in tables.items()}

    assert read_grades(None, **paths, grade_map="Exact=2,Partial=1,Irrelevant=0") == expect_grades(2)


def test_conflicting_grades_get_the_median_in_every_reader_and_are_counted(capsys):
    frame = pd.concat([GRADED.assign(grade=alternate(1, 0))] * 2 + [GRADED[:3].assign(grade=[0, 1, 0])])

    assert read_grades(frame) == expect_grades()
    assert "3 pairs have conflicting grades, such as the one on line 17 (1 and 0)" in capsys.readouterr().err
    groups = Groups.read(frame)
    assert [groups.corpus.get_texts(rows) for rows in groups.positives] == [[text] for text in POSITIVES]


@pytest.mark.parametrize("name", ["id", "_id"])
def test_dataset_ignores_a_bare_id_column_unless_it_is_named(name):
    frame = PAIRS.assign(**{name: range(len(PAIRS))})

    (table,) = Dataset.read(frame).summary.tables
    (named_table,) = Dataset.read(frame, columns={"id": name}).summary.tables

    assert ("id" in table.roles, table.unread_columns) == (False, [name])
    assert named_table.roles["id"] == name


def test_dataset_summary_has_roles_unread_columns_grade_counts_and_an_example():
    (table,) = Dataset.read(ESCI.assign(esci_label=alternate("E", "I")), grade_map={"E": 2, "I": 0}).summary.tables

    assert table.roles == {"query": "query", "text": "product_title", "grade": "esci_label", "id": "product_id"}
    assert table.unread_columns == ["example_id", "product_locale", "small_version"]
    assert (table.row_count, table.grade_counts) == (16, {"2": 8, "0": 8})
    assert table.example == {"query": QUERIES[0], "text": POSITIVES[0], "grade": "E", "id": "B0000"}


@pytest.mark.parametrize(
    ("column", "train_cell", "held_out_cell", "held_out_split"),
    [
        ("dataset", "train_set", "test_set", "test"),
        ("partition", "Train", "Eval", "dev"),
        ("subset", "train", "hold-out", "test"),
        ("is_test", 0, 1, "test"),
        ("is_train", True, False, "test"),
    ],
)
def test_read_inputs_keeps_held_out_queries_under_other_spellings(column, train_cell, held_out_cell, held_out_split):
    inputs = read_inputs(PAIRS.assign(**{column: [train_cell] * 6 + [held_out_cell] * 2}), DataConfig())

    split_queries = {split: [inputs.queries[key] for key in qrels] for split, qrels in inputs.splits.items() if qrels}
    assert split_queries == {"train": QUERIES[:6], held_out_split: QUERIES[6:]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1 501 602\n2 503 777\n3 9 8123\n", "document ids"),
        ("1 a 1\n1 b 2\n1 c 3\n2 a 1\n2 d 2\n2 e 3\n", "the ranks of a run"),
    ],
)
def test_read_qrels_refuses_id_triples_and_rankings(file, rows, message):
    path = file(rows.replace(" ", "\t"), "labels.tsv")

    with pytest.raises(InputError, match=f"{message}.* --grade-column 3"):
        read_qrels(path)
    assert sum(map(len, read_qrels(path, {"grade": "3"}).values())) == rows.count("\n")


def test_read_qrels_splits_cells_only_under_a_plural_id_column(file):
    assert read_qrels(file("query_id,doc_ids\nq1,a; b\n", "a.csv")) == {"q1": {"a": 1, "b": 1}}
    assert read_qrels(file("query_id,doc_id\nq1,a; b\n", "a.csv")) == {"q1": {"a; b": 1}}


def test_read_qrels_reports_a_ranklib_error_cell_as_unjudged(file, capsys):
    assert read_qrels(file("2 qid:1 # a\n#DIV/0! qid:1 # b\n# 3 qid:1 # c\n")) == {"1": {"a": 2}}
    assert "1 of 2 pairs have an empty grade" in capsys.readouterr().err


def test_read_labels_adopts_the_ids_that_search_and_index_give_the_same_table(file):
    path = file(to_csv(PAIRS.assign(id=range(11, 19))), "faq.csv")
    run = Run.read({query_id: {"11": 1.0} for query_id in read_queries(path)})

    labels = read_labels(str(path), ReadOptions(), runs=[run], for_evaluation=True)

    assert labels.splits["train"] == {str(number): {str(number): 1} for number in range(11, 19)}
    assert {key: labels.queries[key] for key in labels.splits["train"]} == dict(
        zip(map(str, range(11, 19)), QUERIES, strict=True)
    )


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (PAIRS.assign(url=[f"https://example.org/{plant}" for plant in PLANTS]), "neither grades nor negatives"),
        (GRADED.assign(x=alternate("answers the question well", "does not answer it")), "neither grades nor negatives"),
        (pd.DataFrame({"answer": POSITIVES, "question": [f"{query}?" for query in QUERIES]}), "the other way round"),
    ],
)
def test_read_inputs_refuses_headerless_columns_that_do_not_fit_the_usual_order(file, frame, message):
    with pytest.raises(InputError, match=message):
        read_grades(file(frame.to_csv(index=False, header=False, sep="\t"), "table.tsv"))


def test_run_read_orders_by_the_named_column_when_ranks_and_scores_disagree(file):
    path = file("qid,docid,rank,score\nq,near,1,0.1\nq,far,2,0.9\n", "run.csv")

    with pytest.raises(InputError, match=r"--rank-column rank .* --score-column score"):
        Run.read(path)
    for role, best in ("rank", "near"), ("score", "far"):
        Run.read(path, {role: role}).write(path.with_name(role))
        assert path.with_name(role).read_text().split()[2] == best


def test_run_read_orders_by_score_when_ranks_are_only_stale(file):
    path = file("qid,docid,rank,score\nq,a,1,0.5\nq,b,2,0.9\nq,c,3,0.1\n", "run.csv")

    assert list(Run.read(path).to_dict()["q"]) == ["b", "a", "c"]


def test_run_read_orders_distances_by_the_advised_flag(file):
    path = file("qid,docid,distance\nq,far,0.9\nq,near,0.1\nq,distant,0.9\n", "run.csv")

    with pytest.raises(InputError, match="--rank-column distance if the lowest"):
        Run.read(path)
    assert Run.read(path, {"rank": "distance"}).to_dict()["q"] == pytest.approx(
        {"near": -0.1, "far": -0.9, "distant": -0.9}
    )


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("qid docid score\nq a 95\nq b 60\nq c 12\n", "score"),
        ("qid docid rank score\nq a 1 3\nq b 2 2\nq c 3 2\n", "score"),
        ("q a 95\nq b 60\nq c 12\n", "3"),
    ],
)
def test_read_qrels_refuses_a_run_with_integer_scores(file, content, column):
    path = file(content.replace(" ", "\t"), "labels.tsv")

    with pytest.raises(InputError, match=f"scores of a run.* --grade-column {column}"):
        read_qrels(path)
    assert list(read_qrels(path, {"grade": column})["q"]) == ["a", "b", "c"]


@pytest.mark.parametrize("iterations", [("0", "1", "1"), ("0.5", "1", "4.5"), ("1", "2", "3")])
@pytest.mark.parametrize("document_ids", [("a", "b", "c"), ("d1", "d2", "d3"), ("12", "40", "7")])
def test_read_qrels_reads_trec_with_varying_iterations_and_short_ids(file, iterations, document_ids):
    grades = dict(zip(document_ids, (2, 0, 1), strict=True))
    rows = list(zip(iterations, grades, strict=True))
    lines = [f"{query} {iteration} {key} {grades[key]}\n" for query in "123" for iteration, key in rows]

    assert read_qrels(file("".join(lines))) == dict.fromkeys("123", grades)


def test_read_qrels_refuses_four_numeric_columns_whose_third_could_be_grades(file):
    path = file("1 1 2 1\n1 2 0 1\n1 3 0 2\n")

    with pytest.raises(InputError, match=r"--grade-column 3; .* --id-column 3 --grade-column 4"):
        read_qrels(path)
    assert read_qrels(path, {"grade": "3"}) == {"1": {"1": 2, "2": 0, "3": 0}}
    assert read_qrels(path, {"id": "3", "grade": "4"}) == {"1": {"2": 1, "0": 2}}


@pytest.mark.parametrize(
    "second_row", [("Your question", "Your answer", ""), ("Ask us", "Tell us", "Start Date"), ("str", "str", "date")]
)
def test_read_inputs_refuses_a_possible_second_header_row(file, second_row):
    rows = PAIRS.assign(date="2024-03-01").to_csv(index=False, header=False)
    path = file(f"question,answer,StartDate\n{','.join(second_row)}\n{rows}", "survey.csv")

    with pytest.raises(InputError, match=r"line 2: .* second header row.* --header yes"):
        read_grades(path)
    assert read_grades(path, header="yes", columns={"grade": "none"}) == UNGRADED | {second_row[0]: {second_row[1]: 1}}


@pytest.mark.parametrize(
    ("query", "text"),
    [("opening hours", "nine to five"), ("Can I pay later?", "Why not?"), ("description", "It is on the label.")],
)
def test_read_inputs_refuses_a_first_record_that_resembles_a_header(file, query, text):
    rows = [(query, text), *((f"{other}?", positive) for other, positive, _ in TRIPLES)]
    path = file("".join(f"{first}\t{second}\n" for first, second in rows), "pairs.tsv")

    with pytest.raises(InputError, match="--header no"):
        read_grades(path)
    assert read_grades(path, header="no") == {first: {second: 1} for first, second in rows}
