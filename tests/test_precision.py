import json
import logging
import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import torch
from every_class import build, trainer_for
from plain import relative_error
from tiny import FAMILIES, make_texts, stored_weights

from cocondenser.corpora import read_run
from cocondenser.modeling_cocondenser import DenseRetriever, InputError
from cocondenser.retrieval import Index, build_index, evaluate, with_precision
from cocondenser.retrieval.precision import lowered
from cocondenser.retrieval.quantisation import Int8Linear

pytestmark = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"),
    reason="int8 runs on x86 CPUs",
)

TEXTS = make_texts(30)
QUERIES = [text[:25] for text in reversed(TEXTS)]
ONE_LAYER = """
import torch
from cocondenser.retrieval.quantisation import quantise_layers
torch.manual_seed(0)
layer, tokens = torch.nn.Linear(256, 64).requires_grad_(False), torch.rand(99, 256)
layer.weight.abs_()
expected = tokens @ layer.weight.T + layer.bias
quantise_layers(torch.nn.ModuleList([layer]))
with torch.no_grad():
    print(((layer(tokens) - expected).abs() / expected).max().item())
"""


@pytest.fixture(scope="module")
def retriever(tiny_backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retriever")
    DenseRetriever.from_backbone(tiny_backbone, pooling="mean").save_pretrained(folder)
    return folder


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_backbone_gives_nearly_its_fp32_vectors(backbone_of, family, precision):
    model = DenseRetriever.from_backbone(backbone_of(family), pooling="mean")
    expected = model.encode_passages(TEXTS)
    found = with_precision(model, precision, TEXTS).encode_passages(TEXTS)
    assert found.dtype == torch.float32 and 0 < relative_error(found, expected) < 0.02
    assert torch.equal(model.encode_passages(TEXTS), expected)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("kind", ["towers", "prefixes", "adapted", "twinbert", "colbert", "monobert"])
def test_every_class_gives_nearly_its_fp32_scores(tiny_backbone, kind, precision):
    model = build(kind, tiny_backbone)
    assert 0 < relative_error(lowered(model, precision).score(QUERIES, TEXTS), model.score(QUERIES, TEXTS)) < 0.05


def test_a_cross_encoders_bf16_scores_are_not_rounded_to_bf16(tiny_backbone):
    scores = lowered(build("monobert", tiny_backbone), "bf16").score(QUERIES, TEXTS)
    assert (scores != scores.bfloat16()).all()


def test_an_int8_vector_does_not_depend_on_its_neighbours(retriever):
    model = with_precision(DenseRetriever.from_backbone(retriever), "int8", TEXTS)
    layer = next(module for module in model.modules() if isinstance(module, Int8Linear))
    tokens = torch.randn(70, layer.in_features, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert torch.equal(layer(torch.cat([tokens, 1000 * tokens]))[:70], layer(tokens))
        torch.testing.assert_close(
            layer(torch.ones_like(tokens))[0], layer.weight.sum(1) + layer.bias, atol=0.02, rtol=0
        )


def test_an_int8_copy_stands_apart_from_training(retriever, tmp_path):
    model = DenseRetriever.from_backbone(retriever)
    quantised = with_precision(model, "int8", TEXTS)
    before = quantised.encode_passages(TEXTS)
    trainer_for(model, tmp_path).train()
    assert torch.equal(quantised.encode_passages(TEXTS), before)
    assert relative_error(model.encode_passages(TEXTS), before) > 0.05
    with pytest.raises(InputError, match="a copy for inference in int8"):
        trainer_for(quantised, tmp_path)


def test_sums_do_not_overflow_on_processors_without_vnni():
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert 0 < float(subprocess.check_output([sys.executable, "-c", ONE_LAYER], env=environment)) < 0.01


def test_a_model_that_int8_would_harm_stays_in_fp32(retriever, caplog):
    model = DenseRetriever.from_backbone(retriever)
    for layer in model.encoder.encoder.layer:  # one huge activation, which no weight reads
        layer.intermediate.dense.bias.data[0] = 1e4
        layer.output.dense.weight.data[:, 0] = 0
    with caplog.at_level(logging.WARNING):
        assert with_precision(model, "int8", TEXTS) is model
    assert "fp32 is used instead" in caplog.text


def test_what_cannot_be_checked_is_not_used(retriever, tiny_backbone):
    model = DenseRetriever.from_backbone(retriever)
    assert with_precision(model, "int8", TEXTS[:2] * 20) is model
    assert with_precision(model, None, TEXTS) is model
    with pytest.raises(InputError, match="no precision 'int4'"):
        with_precision(model, "int4", TEXTS)
    with pytest.raises(InputError, match="give a query for each passage"):
        with_precision(build("colbert", tiny_backbone), "int8", TEXTS)
    with pytest.raises(InputError, match="2 queries for 30 passages"):
        with_precision(model, "int8", TEXTS, QUERIES[:2])


def test_an_int8_index_records_it_and_keeps_the_fp32_model(retriever, tiny_collection, tmp_path, run):
    corpus, folder = tiny_collection / "corpus.jsonl", tmp_path / "index"
    command = ("index", "--model", retriever, "--corpus", corpus, "--output")
    assert run(*command, folder, "--precision", "int8")["precision"] == "int8"
    assert run(*command, tmp_path / "exact")["precision"] == "fp32"
    assert torch.equal(stored_weights(folder / "encoder"), stored_weights(retriever))
    found, expected = (
        Index.open(tmp_path / own, retriever).search_many({"q": "river"}, 60) for own in ("index", "exact")
    )
    assert found != expected and found["q"] == pytest.approx(expected["q"], abs=0.01)

    assert run(*command, folder, "--kind", "hnsw")["precision"] == "int8"
    with pytest.raises(InputError, match=r"--precision \(was int8\)"):
        build_index(retriever, corpus, folder, precision="fp32")
    (more := tmp_path / "more.jsonl").write_text(json.dumps({"id": "new", "text": "river"}))
    assert run("index", "--add", "--corpus", more, "--output", folder)["precision"] == "int8, fp32"


def test_the_other_commands_take_a_precision(retriever, tiny_collection, tmp_path, run):
    model, data = ("--model", retriever), ("--data", tiny_collection)
    vectors, runs = {}, {}
    for precision in ("fp32", "int8"):
        own, chosen = tmp_path / precision, ("--precision", precision)
        run("encode", *model, "--corpus", tiny_collection, "--output", f"{own}.parquet", *chosen)
        vectors[precision] = torch.tensor(pq.read_table(f"{own}.parquet")["vector"].to_pylist())
        assert run("evaluate", *model, *data, "--output", f"{own}.trec", *chosen)["settings"]["precision"] == precision
        run("rerank", *model, *data, "--run", tmp_path / "fp32.trec", "--output", f"{own}.reranked", *chosen)
        runs[precision] = read_run(f"{own}.reranked")["q0"]
        assert run("mine", *model, *data, "--output", f"{own}.jsonl", *chosen)["negatives"] == 40 * 30
    assert 0 < relative_error(vectors["int8"], vectors["fp32"]) < 0.02
    assert runs["int8"] != runs["fp32"] and runs["int8"] == pytest.approx(runs["fp32"], abs=0.01)
    assert (tmp_path / "int8.jsonl").read_text() != (tmp_path / "fp32.jsonl").read_text()
    with pytest.raises(InputError, match="bm25 has none"):
        evaluate("bm25", tiny_collection, precision="int8")
