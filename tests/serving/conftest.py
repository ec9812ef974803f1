import pytest
from models import TINY
from serving.examples import KEY, MARKUP
from workflows.toy_collection import CORPUS

from lcerank import Corpus, Index, Pipeline, Reranker, Server


@pytest.fixture(scope="module", autouse=True)
def _unset_api_key():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("LCERANK_API_KEY", raising=False)
        yield


@pytest.fixture(scope="session")
def reranker():
    return Reranker.load(TINY, precision="fp32", device="cpu", threads=2)


@pytest.fixture(scope="session")
def pipeline(reranker):
    corpus = Corpus.from_documents(CORPUS | {"<i>id</i>": {"title": "<u>Otters</u>", "text": MARKUP}})
    return Pipeline(reranker, Index.build(corpus).retriever(), corpus)


@pytest.fixture(scope="module")
def server(pipeline):
    with Server(pipeline, port=0) as server:
        yield server


@pytest.fixture(scope="module")
def keyed_server(pipeline):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LCERANK_API_KEY", KEY)
        server = Server(pipeline, port=0)
    with server:
        yield server
