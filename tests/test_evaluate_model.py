import json

import pytest
from folders import write_beir

from cocondenser.cli import main
from cocondenser.corpora import Document, open_collection, read_run
from cocondenser.modeling_cocondenser.errors import InputError
from cocondenser.retrieval.evaluation import evaluate, evaluate_model, evaluate_run

DOCUMENTS = [
    Document("007", "Volcano", "hot rock flows down"),
    Document("2", "Glacier", "cold ice flows down slowly"),
    Document("3", "Desert", "hot sand and little rain"),
]
QUERIES = {"a": "volcano", "b": "little rain", "unjudged": "ice"}
QRELS = {"a": ["007"], "b": ["3"]}


def write_collection(folder, documents=DOCUMENTS, qrels=QRELS):
    return write_beir(folder, documents, QUERIES, qrels)


def test_results_tell_a_corpus_with_titles_from_one_without(tmp_path):
    titled = evaluate("bm25", write_collection(tmp_path / "titled"))
    untitled = [document._replace(title="") for document in DOCUMENTS]
    bare = evaluate("bm25", open_collection(write_collection(tmp_path / "bare", untitled)))
    assert (titled.metrics["RR@10"], bare.metrics["RR@10"]) == (1, 0.5)
    assert (titled.settings["fields"], bare.settings["fields"]) == (["title", "text"], ["text"])
    assert (titled.settings["documents"], titled.settings["split"], titled.queries) == (3, "test", 2)


def test_judgements_that_name_missing_documents_are_counted_and_shown(tmp_path, caplog):
    evaluation = evaluate("bm25", write_collection(tmp_path, qrels={"a": ["7"], "b": ["3", "absent"]}))
    assert evaluation.metrics["R@100"] == 0.25
    assert evaluation.counts["missing_documents"] == 2
    assert "absent" in caplog.text and "007" in caplog.text


def test_excluding_a_query_from_its_results_leaves_a_full_ranking(tmp_path):
    queries, qrels = {"007": "hot rock flows", "x": "hot sand"}, {"007": {"2": 1, "3": 1}, "x": {"3": 1}}
    evaluation = evaluate_model("bm25", DOCUMENTS, queries, qrels, "P@1", exclude_self=True, output=tmp_path / "run")
    assert evaluation.metrics == {"P@1": 1}
    assert [len(results) for results in read_run(tmp_path / "run").values()] == [1, 1]


def test_a_dense_model_is_scored_on_its_own_inner_products(tiny_backbone, tmp_path):
    from cocondenser.modeling_cocondenser import DenseRetriever

    model = DenseRetriever.from_backbone(str(tiny_backbone), pooling="mean", passage_max_length=8)
    documents = [document._replace(title="") for document in DOCUMENTS]
    passages = model.encode_passages([document.text for document in documents])
    scores = model.encode_queries([QUERIES["a"], QUERIES["b"]]) @ passages.T
    ranks = [int((scores[query] >= scores[query, relevant]).sum()) for query, relevant in ((0, 0), (1, 2))]

    evaluation = evaluate(model, write_collection(tmp_path, documents), metrics="RR")

    assert [row["RR"] for row in evaluation.per_query.values()] == [1 / rank for rank in ranks]
    assert evaluation.settings["passage_max_length"] == 8
    assert evaluation.settings["truncated_share"] > 0


def test_command_saves_a_run_that_scores_the_same_and_never_overwrites_it(tmp_path, capsys):
    data, run = write_collection(tmp_path / "data"), tmp_path / "run.trec"
    command = ["evaluate", "--model", "bm25", "--data", str(data), "--output", str(run), "--json"]
    assert main(command) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["metrics"] == evaluate_run(run, data / "qrels" / "test.tsv").metrics
    assert (list(printed["metrics"]), printed["queries"]) == (["nDCG@10", "RR@10", "R@100"], 2)
    run.write_text("mine")
    assert main(command) == 2
    assert run.read_text() == "mine"


@pytest.mark.parametrize(
    ("mistake", "message"), [({"split": "dev"}, "test"), ({"metrics": "F1"}, "F1"), ({"top_k": 10}, "--top-k")]
)
def test_mistakes_are_found_before_the_model_loads(tmp_path, mistake, message):
    with pytest.raises(InputError, match=message):
        evaluate(tmp_path / "no model", write_collection(tmp_path), **mistake)


def test_bm25_on_scifact_gives_the_known_figures(real_data):
    evaluation = evaluate("bm25", real_data / "collections" / "scifact")
    assert evaluation.queries == 300
    assert evaluation.metrics == pytest.approx({"nDCG@10": 0.6863, "RR@10": 0.6492, "R@100": 0.9127}, abs=0.01)
