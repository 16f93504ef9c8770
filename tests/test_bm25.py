import math
import random
from collections import Counter

import pytest
import pytrec_eval

from cocondenser.corpora import Document, open_collection
from cocondenser.modeling_cocondenser.errors import InputError
from cocondenser.retrieval import BM25, retrieve
from cocondenser.retrieval.bm25 import Analyzer


def documents_of(*texts):
    return [Document(str(number), "", text) for number, text in enumerate(texts)]


def test_scores_follow_lucenes_formula():
    texts = ["red fox red hen", "red barn", "blue fox den cub fox fox", "green hill"]
    counts = [Counter(text.split()) for text in texts]
    mean_length = sum(count.total() for count in counts) / len(counts)

    def weight(term, count):
        holders = sum(term in other for other in counts)
        idf = math.log(1 + (len(counts) - holders + 0.5) / (holders + 0.5))
        return idf * count[term] / (count[term] + 1.5 * (0.25 + 0.75 * count.total() / mean_length))

    expected = {str(number): weight("red", count) + weight("fox", count) for number, count in enumerate(counts[:3])}
    hits = BM25(iter(documents_of(*texts))).search({"q": "red fox"}, 10)["q"]
    assert hits == pytest.approx(expected)
    assert list(hits) == sorted(expected, key=expected.get, reverse=True)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("RUNNING dog", "0"),
        ("книгами", "1"),
        ("北京", "2"),
        ("gpu", "3"),
        ("显卡", "3"),
        ("किताब", "4"),
        ("猫", "5"),
    ],
)
def test_one_corpus_may_mix_languages(query, expected):
    texts = ["The dogs run", "Я читаю книги", "我住在北京市", "新的ＧＰＵ显卡", "यह किताब है", "猫"]
    assert list(BM25(documents_of(*texts)).search({"q": query}, 10)["q"]) == [expected]


@pytest.mark.parametrize("texts", [["the dog", ""], ["", "the"]])
def test_queries_without_a_known_term_get_no_hits(texts):
    run = BM25(documents_of(*texts)).search({"empty": "", "stopword": "the", "unknown": "zebra"}, 5)
    assert run == {"empty": {}, "stopword": {}, "unknown": {}}


def test_ties_at_the_cut_keep_corpus_order():
    bm25 = BM25(documents_of(*["same words"] * 50))
    assert list(bm25.search({"q": "words"}, 3)["q"]) == ["0", "1", "2"]
    with pytest.raises(InputError, match="top_k"):
        bm25.search({"q": "words"}, 0)


def test_titles_are_searched_and_recorded():
    documents = [Document("a", "Volcano", "hot rock"), Document("b", "", "cold ice")]
    retrieved = retrieve("bm25", iter(documents), {"q": "volcanoes"}, 5, progress=False)
    assert list(retrieved.run["q"]) == ["a"]
    assert retrieved.document_ids == ["a", "b"]
    assert retrieved.settings["fields"] == ["title", "text"]


# bm25s with each collection's own stopwords and stemmer, or character pairs for Chinese: nDCG@10 and R@100.
REFERENCE = {
    "scifact": (0.6863, 0.9127),
    "nfcorpus": (0.3210, 0.2466),
    "squad-dev": (0.8842, 0.9913),
    "cmrc2018-zh": (0.9768, 0.9960),
    "xquad-en": (0.9683, 0.9966),
    "xquad-ru": (0.9530, 0.9941),
    "xquad-zh": (0.9612, 0.9950),
    "cranfield": (0.3729, 0.7381),
    "vaswani": (0.4280, 0.5966),
}


@pytest.mark.parametrize("name", REFERENCE)
def test_one_set_of_defaults_matches_bm25_tuned_to_each_language(real_data, name):
    collection = open_collection(real_data / "collections" / name)
    qrels = collection.qrels("test")
    run = BM25(collection.documents()).search(collection.queries("test"), 100)
    values = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.100"}).evaluate(run).values()
    means = [sum(value[measure] for value in values) / len(qrels) for measure in ("ndcg_cut_10", "recall_100")]
    assert means == pytest.approx(REFERENCE[name], abs=0.01)


def test_ascii_text_has_the_terms_that_it_has_beside_other_characters():
    rng, analyzer = random.Random(0), Analyzer()
    pieces = [*map(chr, range(128)), *["The ", "Running", " it's", "a_b", " "] * 10]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=30))
        assert list(analyzer.terms(text)) == list(analyzer.terms(f"{text} —"))
