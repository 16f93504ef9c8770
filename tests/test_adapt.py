import random
from pathlib import Path

import pytest
import torch
from folders import write_beir
from tiny import make_texts

from cocondenser.cli import main
from cocondenser.corpora import Document
from cocondenser.modeling_cocondenser import DenseRetriever, InputError
from cocondenser.recipes import adapt, adaptation, budget, survey
from cocondenser.retrieval import Index, add_documents, build_index, evaluate_run, retrieve

NAMES = ["".join(random.Random(number).choices("bcdfghjklmnpqrtvwxz", k=5)) for number in range(200)]
DOCUMENTS = [Document(f"d{n}", "", f"{NAMES[n]} is. {text} {NAMES[n]}.") for n, text in enumerate(make_texts(200))]
# A name, and words that other documents have too. No such text is in the corpus.
QUERIES = {f"q{n}": f"the {NAMES[n]} of {max(DOCUMENTS[n].text.split(), key=len)}" for n in range(200)}
QRELS = {f"q{n}": {f"d{n}": 1} for n in range(200)}


def ndcg(run):
    return evaluate_run(run, {query: QRELS[query] for query in run}, ["nDCG@10"]).metrics["nDCG@10"]


def dense_ndcg(model):
    return ndcg(retrieve(model, DOCUMENTS, QUERIES, 10, progress=False).run)


def saved(backbone, folder, **settings):
    DenseRetriever.from_backbone(backbone, pooling="mean", passage_max_length=32, **settings).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def start(backbone_of, tmp_path_factory):
    return saved(backbone_of(num_hidden_layers=1), tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def adapted(start, tmp_path_factory):
    return adapt(iter(DOCUMENTS), tmp_path_factory.mktemp("adapted"), model=start, progress=False)


@pytest.fixture
def encoded_rows(monkeypatch):
    """The passages that pass through an encoder."""
    rows, encode = [], DenseRetriever.encode_tokens

    def noting(self, ids, side="passage", *args, **kwargs):
        rows.extend(tuple(row) for row in ids if side == "passage")
        return encode(self, ids, side, *args, **kwargs)

    monkeypatch.setattr(DenseRetriever, "encode_tokens", noting)
    return rows


def test_dense_search_gains_on_queries_that_it_never_saw(start, adapted):
    assert dense_ndcg(adapted.output) > dense_ndcg(start) + 0.2
    assert (adapted.check, adapted.strength, adapted.coverage) == ("label-free", 1, 1)
    assert adapted.after["nDCG@10"] > adapted.before["nDCG@10"]
    assert (adapted.vectors_changed, adapted.starting_dimension, adapted.dimension) == (True, 32, 32 + 384)


def test_the_index_is_the_one_that_the_saved_model_builds(adapted, tmp_path):
    ours, fresh = Index.open(adapted.index), build_index(adapted.output, DOCUMENTS, tmp_path, split_long=True)
    assert ours.summary()["passages"] == fresh.summary()["passages"] > len(DOCUMENTS)
    assert ours.summary()["hybrid"]
    expected = fresh.search_many(QUERIES, 200)
    for query, hits in ours.search_many(QUERIES, 5).items():
        assert hits == pytest.approx({name: expected[query][name] for name in hits}, abs=1e-5)


def test_documents_that_are_added_later_are_found_by_their_known_terms(start, tmp_path):
    index = adapt(DOCUMENTS, tmp_path, model=start, progress=False).index
    later = [Document(f"new{n}", "", f"{NAMES[n]} with {NAMES[n + 1]}") for n in range(0, 200, 10)]
    run = add_documents(index, later).search_many({document.id: document.text for document in later}, 3)
    assert sum(query in hits for query, hits in run.items()) >= 18


def test_the_card_calls_its_figure_label_free_and_no_file_quotes_the_corpus(adapted):
    folder = Path(adapted.output)
    assert "Label-free" in (folder / "README.md").read_text()
    for path in filter(lambda path: path.is_file(), folder.iterdir()):
        assert not [secret for secret in (*NAMES[:5], str(folder.parent)) if secret.encode() in path.read_bytes()]


def test_a_rerun_does_nothing_and_other_work_is_refused(start, adapted, encoded_rows):
    assert adapt(DOCUMENTS, adapted.output, model=start, progress=False) == adapted
    assert not encoded_rows
    with pytest.raises(InputError, match="whose data differs"):
        adapt(DOCUMENTS[1:], adapted.output, model=start)
    with pytest.raises(InputError, match="whose keep_vectors differs"):
        adapt(DOCUMENTS, adapted.output, model=start, keep_vectors=True)
    with pytest.raises(InputError, match="other work"):
        adapt(DOCUMENTS, start, model=start)


@pytest.mark.parametrize("stage", ["write_card", "build_index"])
def test_an_interrupted_run_encodes_no_passage_twice(start, adapted, tmp_path, monkeypatch, encoded_rows, stage):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(adaptation, stage, interrupt)
        adapt(DOCUMENTS, tmp_path, model=start, progress=False)
    result = adapt(DOCUMENTS, tmp_path, model=start, progress=False)
    assert len(encoded_rows) == len(set(encoded_rows)) > len(DOCUMENTS)
    assert Index.open(result.index).search_many(QUERIES) == Index.open(adapted.index).search_many(QUERIES)
    assert not (tmp_path / adaptation.WORK).exists()


@pytest.mark.parametrize("settings", [{}, {"similarity": "dot", "query_prompt": "river: "}])
def test_kept_vectors_are_identical_and_an_old_index_gains(backbone_of, tmp_path, settings):
    start = saved(backbone_of(num_hidden_layers=1), tmp_path / "start", **settings)
    old = build_index(start, DOCUMENTS, tmp_path / "old")
    result = adapt(DOCUMENTS, tmp_path / "new", model=start, keep_vectors=True, progress=False)
    texts = [document.text for document in DOCUMENTS]
    before, after = (DenseRetriever.from_backbone(model).encode_passages(texts) for model in (start, result.output))
    assert torch.equal(before, after) and not result.vectors_changed
    assert ndcg(Index.open(old.folder, result.output).search_many(QUERIES)) > ndcg(old.search_many(QUERIES)) + 0.05


@pytest.mark.parametrize("keep_vectors", [False, True])
def test_an_adapted_model_can_be_adapted_again(adapted, tmp_path, keep_vectors):
    documents = [*DOCUMENTS, *(Document(f"new{n}", "", f"zz{NAMES[n]} is. {DOCUMENTS[n].text}") for n in range(40))]
    result = adapt(documents, tmp_path, model=adapted.output, keep_vectors=keep_vectors, progress=False)
    assert (result.dimension, result.strength) == (adapted.dimension, 1)
    assert result.vectors_changed is not keep_vectors
    run = Index.open(result.index).search_many({f"new{n}": f"zz{NAMES[n]}" for n in range(40)}, 3)
    # Kept vectors have no trace of new terms.
    assert keep_vectors or sum(query in hits for query, hits in run.items()) > 35


def test_judgements_measure_the_gain_as_evaluate_does(start, tmp_path, run):
    data = write_beir(tmp_path / "data", DOCUMENTS, QUERIES, QRELS, "dev")
    result = run("adapt", "--model", start, "--data", data, "--output", tmp_path / "out", "--no-split-long")
    assert (result["check"], result["check_queries"]) == ("judgements", 200)
    assert result["before"]["nDCG@10"] == pytest.approx(dense_ndcg(start), abs=1e-3)
    assert result["after"]["nDCG@10"] == pytest.approx(dense_ndcg(tmp_path / "out"), abs=1e-3)


def test_it_falls_back_when_the_judgements_prefer_the_starting_model(start, tmp_path, capsys):
    own_hits = retrieve(start, DOCUMENTS, QUERIES, 10, progress=False).run
    data = write_beir(tmp_path / "data", DOCUMENTS, QUERIES, own_hits, "dev")
    options = ["--model", start, "--data", data, "--output", tmp_path / "out", "--no-split-long"]
    assert main(["adapt", *map(str, options)]) == 0
    printed = capsys.readouterr().out
    assert "At strength 0.25 the check fell" in printed and "stay valid" in printed
    queries = [DenseRetriever.from_backbone(model).encode_queries(NAMES) for model in (start, tmp_path / "out")]
    assert torch.equal(*queries)
    assert len(Index.open(tmp_path / "out" / "index")) == len(DOCUMENTS)


def test_a_corpus_too_large_for_the_time_gets_a_model_from_a_sample_and_no_index(start, tmp_path, caplog):
    result = adapt(DOCUMENTS, tmp_path, model=start, max_minutes=1e-6, progress=False)
    assert "too long for --max-minutes" in caplog.text
    assert (result.index, result.passages) == (None, budget.FIRST_STEP) and 0.2 < result.coverage < 0.8
    assert not (tmp_path / "index").exists()
    assert dense_ndcg(tmp_path) > dense_ndcg(start)


def test_a_corpus_past_the_sample_is_still_indexed_whole_if_time_allows(start, tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_DOCUMENTS", 120)
    result = adapt(DOCUMENTS, tmp_path, model=start, progress=False)
    assert result.coverage < 0.8
    assert list(Index.open(result.index).ids()) == [document.id for document in DOCUMENTS]


@pytest.mark.parametrize("texts", [make_texts(10), make_texts(1) * 3000, [""] * 100], ids=["ten", "copies", "empty"])
def test_too_little_text_is_refused_and_leaves_nothing(start, tmp_path, texts):
    with pytest.raises(InputError, match=r"distinct passages.*cocondenser index"):
        adapt(texts, tmp_path, model=start)
    assert not list(tmp_path.iterdir())


def test_single_words_leave_the_model_as_it_is(start, tmp_path):
    result = adapt(NAMES, tmp_path, model=start, progress=False)
    assert (result.strength, result.vectors_changed, result.check) == (0, False, None)
    assert Index.open(result.index).search(NAMES[7], 1)[0].text == NAMES[7]


def test_a_tokenizer_that_cannot_read_the_corpus_is_refused(start, tmp_path):
    with pytest.raises(InputError, match=r"cannot read 100% .*Cyrillic.*multilingual"):
        adapt([f"Это документ номер {number} о реках." for number in range(100)], tmp_path, model=start)


def test_mixed_languages_get_lexical_evidence_only_on_request(start, tmp_path):
    chinese = ["".join(random.Random(number).choices("山水火木金土日月。", k=25)) for number in range(60)]
    texts = [document.text for document in DOCUMENTS] + chinese
    cautious = adapt(texts, tmp_path / "cautious", model=start, progress=False)
    assert (cautious.strength, cautious.vectors_changed) == (0, False) and "--strength 1" in cautious.steps[0]
    assert adapt(texts, tmp_path / "asked", model=start, strength=1, progress=False).strength == 1


def test_a_raw_backbone_is_pretrained_first(backbone_of, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptation, "PRETRAINING_SHARE", 0.002)
    backbone = backbone_of(num_hidden_layers=2)
    result = adapt(DOCUMENTS, tmp_path, model=backbone, max_minutes=10, progress=False)
    assert result.steps[0].startswith("Pre-trained")
    before, after = (DenseRetriever.from_backbone(model).encoder for model in (backbone, tmp_path))
    assert not torch.equal(before.get_input_embeddings().weight, after.get_input_embeddings().weight)
    assert dense_ndcg(tmp_path) > dense_ndcg(backbone) + 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--corpus"),
        (["--corpus", ".", "--max-minutes", "0"], "above 0"),
        (["--corpus", ".", "--strength", "-1"], "from 0 to 10"),
        (["--corpus", ".", "--split", "dev"], "--data"),
    ],
)
def test_mistakes_name_the_remedy(tmp_path, run, options, message):
    assert message in run("adapt", "--output", tmp_path, *options, status=2)
