import os

import pytest
from models import TINY, compute_reference_scores
from scipy.special import expit

from lcerank import Reranker
from lcerank.reranking.policy import Policy

# Read when the frameworks are imported.
os.environ |= {"HAYSTACK_TELEMETRY_ENABLED": "false", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}


class Example:
    """A query and documents that lexical matching ranks incorrectly. The last is relevant only through its title."""

    query = "what do otters eat"
    documents = (
        {"text": "What do you do when otters do what otters do? Eat your hat.", "title": ""},
        {"text": "What the railway did not do was open before 1830.", "title": ""},
        {"text": "Sea otters eat urchins, crabs, clams and snails.", "title": ""},
        {"text": "They mostly eat fish, frogs and crayfish.", "title": "River otters"},
    )

    def __init__(self):
        self.logits = compute_reference_scores(
            TINY, [(self.query, "{title} {text}".format(**document)) for document in self.documents]
        )
        self.order = (-self.logits).argsort().tolist()
        self.texts = [self.documents[index]["text"] for index in self.order]
        self.probabilities = expit(self.logits[self.order]).tolist()
        assert self.order != sorted(self.order)


@pytest.fixture(scope="session")
def example():
    return Example()


@pytest.fixture(scope="session")
def reranker():
    return Reranker.load(TINY, precision="fp32")


@pytest.fixture
def passthrough_reranker(reranker, monkeypatch):
    """A reranker whose policy preserves the first-stage order when it receives first-stage scores."""
    monkeypatch.setattr(reranker, "policy", Policy(blend=1.0, advised=False))
    return reranker
