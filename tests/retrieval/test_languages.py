import pytest
import Stemmer

from lcerank.data import Corpus
from lcerank.errors import InputError
from lcerank.retrieval import Index, analyse


@pytest.mark.parametrize("language", sorted(set(Stemmer.algorithms()) - {"english", "porter"}))
def test_analyse_uses_language_stemmer_without_english_stop_words(language):
    words = ["was", "will", "häusern", "continuellement", "corriendo", "книгами", "kitaplardan", "الكتاب", "लड़कियों"]
    assert analyse(" ".join(words), language) == Stemmer.Stemmer(language).stemWords(words)


@pytest.mark.parametrize(
    ("language", "variant", "canonical"),
    [
        ("DE", "HÄUSER Straße", "Haus Strasse"),
        ("fra", "L’avion jusqu'à", "avions à"),
        ("it", "dell'acqua un'amica", "acqua amica"),
        ("ca", "l'home", "home"),
        ("tr", "IŞIK İstanbul'da", "ışık istanbul"),
        ("greek", "ΆΝΘΡΩΠΟΣ", "άνθρωποι"),
    ],
)
def test_analyse_returns_same_terms_for_word_variants(language, variant, canonical):
    assert analyse(variant, language) == analyse(canonical, language) != []


@pytest.mark.parametrize("language", ["English", "en", "eng"])
def test_analyse_accepts_every_name_of_english(language):
    assert analyse("the king's generously dying", language) == ["king", "gener", "dy"]


@pytest.mark.parametrize("retriever", ["bm25", "ql"])
def test_saved_index_searches_in_its_language(tmp_path, retriever):
    corpus = Corpus.from_documents({"house": "Ein Haus", "cat": "Eine Katze"})
    Index.build(corpus, language="de").save(tmp_path / "index")

    assert list(Index.load(tmp_path / "index").search({"q": "Häusern"}, 5, retriever).to_dict()["q"]) == ["house"]
    assert Index.build(corpus).search({"q": "Häusern"}, 5, retriever).to_dict() == {"q": {}}


@pytest.mark.parametrize("language", ["klingon", "zh", "français", ""])
def test_analyse_raises_with_choices_on_unknown_language(language):
    with pytest.raises(InputError, match=rf"{language!r}.*Chinese.*french, german"):
        analyse("text", language)
