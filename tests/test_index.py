import json
import os
import random
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from filelock import FileLock

from cocondenser.cli import main
from cocondenser.corpora import Document, read_run
from cocondenser.modeling_cocondenser import DenseRetriever, InputError
from cocondenser.retrieval import Index, add_documents, build_index, encode_corpus, encoding, ranking, retrieve
from cocondenser.retrieval.ranking import Block, rank_exactly

QUERIES = {"a": "red fox", "b": "cold river stone", "c": "hen"}


def corpus(count, words=6):
    rng, vocabulary = random.Random(0), ["red", "fox", "hen", "cold", "river", "stone", "moon", "salt", "pine", "owl"]
    texts = (" ".join(rng.choices(vocabulary, k=rng.randint(words, 2 * words))) for _ in range(count))
    return [Document(f"{number:03}", "tale" * (number % 2), text) for number, text in enumerate(texts)]


@pytest.fixture
def model(tiny_backbone):
    return DenseRetriever.from_backbone(tiny_backbone, pooling="mean", passage_max_length=48, query_prompt="ask ")


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(encoding, "SHARD_DOCUMENTS", 16)


def assert_exact(run, model, documents, top_k, split_long=False):
    """Compare with one plain matrix product per document."""
    queries, best = model.encode_queries(list(QUERIES.values())), {}
    for document in documents:
        pieces = model.split_passages([document.text], [document.title])[0] if split_long else [document.text]
        best[document.id] = (queries @ model.encode_passages(pieces, [document.title] * len(pieces)).T).amax(dim=1)
    for number, hits in enumerate(run[query_id] for query_id in QUERIES):
        scores = {name: float(values[number]) for name, values in best.items()}
        assert hits == pytest.approx({name: scores[name] for name in hits}, rel=1e-4)
        assert list(hits.values()) == pytest.approx(sorted(scores.values(), reverse=True)[:top_k], rel=1e-4)


def test_many_queries_are_scored_in_fp32_even_under_autocast():
    generator = np.random.default_rng(0)
    queries, vectors = (generator.normal(size=(count, 16)).astype(np.float32) + 4 for count in (70, 300))
    vectors.flags.writeable = False  # as a memory-mapped shard is
    with torch.autocast("cpu", torch.bfloat16):
        rankings = list(rank_exactly(torch.from_numpy(queries), [Block(vectors, np.arange(301))], 5))
    for found, scores in zip(rankings, queries.astype(float) @ vectors.T, strict=True):
        assert found == pytest.approx({row: scores[row] for row in np.argsort(-scores)[:5]}, rel=1e-5)


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.*") if path.is_file()}


@pytest.mark.parametrize("kind", ["exact", "hnsw"])
@pytest.mark.parametrize(("count", "split_long"), [(5, False), (50, False), (30, True)])
def test_search_gives_real_distinct_documents_by_inner_product(model, tmp_path, kind, count, split_long):
    documents = corpus(count, 40 if split_long else 6)
    build_index(model, iter(documents), tmp_path, kind=kind, split_long=split_long)
    assert_exact(Index.open(tmp_path).search_many(QUERIES, 10), model, documents, 10, split_long)
    assert_exact(retrieve(model, documents, QUERIES, 10, split_long=split_long).run, model, documents, 10, split_long)


@pytest.mark.parametrize("top_k", [1, 7, 70, 900])
@pytest.mark.parametrize("rising", [False, True])
def test_many_blocks_rank_like_one_sort(top_k, rising):
    rng = np.random.default_rng(0)
    queries, vectors = rng.standard_normal((9, 8), np.float32), rng.standard_normal((600, 8), np.float32)
    vectors = vectors[np.argsort(vectors @ queries[0])] if rising else vectors
    blocks = [ranking.Block(part, np.arange(len(part) + 1)) for part in np.split(vectors, [3, 60, 300, 599])]
    found = ranking.rank_exactly(torch.from_numpy(queries), blocks, top_k)
    assert list(map(list, found)) == np.argsort(-queries @ vectors.T)[:, :top_k].tolist()


def test_the_accelerators_scoring_is_exact_too(model, monkeypatch):
    monkeypatch.setattr(ranking, "_best_on_cpu", lambda *given: ranking._best_on_accelerator(*given[:3]))
    documents = corpus(20, 40)
    assert_exact(retrieve(model, documents, QUERIES, 5, split_long=True).run, model, documents, 5, split_long=True)


def test_ivfpq_with_a_full_probe_is_exact_and_with_one_list_pads_nothing(model, tmp_path):
    documents = corpus(1000)
    index = build_index(model, documents, tmp_path, kind="ivfpq", search_settings={"nprobe": 1})
    assert Index.open(tmp_path).summary()["search_settings"] == {"nprobe": 1}
    narrow, exact = index.search_many(QUERIES, 1000), Index.open(tmp_path, exact=True).search_many(QUERIES, 1000)
    for query, hits in narrow.items():
        assert 0 < len(hits) < 1000
        assert hits == pytest.approx({name: exact[query][name] for name in hits}, rel=1e-4)
    assert_exact(Index.open(tmp_path, search_settings={"nprobe": 99}).search_many(QUERIES, 10), model, documents, 10)
    with pytest.raises(InputError, match=r"'nprobes'.*takes nprobe"):
        Index.open(tmp_path, search_settings={"nprobes": 4})


def test_the_cut_share_is_reported_and_splitting_removes_it(model, tmp_path):
    documents = corpus(3, 2500)
    tokens = model.tokenize_passages([d.text for d in documents], [d.title for d in documents])
    share = build_index(model, documents, tmp_path / "cut").summary()["truncated_share"]
    assert share == retrieve(model, documents, QUERIES, 1).truncated_share == tokens.cut_tokens / tokens.total_tokens
    assert share > 0.98
    index = build_index(model, documents, tmp_path / "split", split_long=True)
    assert index.summary()["truncated_share"] == 0
    (hit,) = index.search("owl", 1)
    score = model.encode_queries(["owl"]) @ model.encode_passages([hit.passage], [hit.title]).T
    assert hit.score == pytest.approx(score.item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["exact", "hnsw"])
def test_added_documents_are_found_and_known_ones_skipped(model, tmp_path, kind):
    documents = corpus(40)
    build_index(model, documents[:25], tmp_path, kind=kind)
    index = add_documents(tmp_path, documents[20:])
    assert (list(index.ids()), index.kind) == ([document.id for document in documents], kind)
    assert_exact(index.search_many(QUERIES, 40), model, documents, 40)
    with pytest.raises(InputError, match="'007'"):
        add_documents(tmp_path, [Document("new", "", "owl"), Document("007", "", "changed")])
    assert len(add_documents(tmp_path, documents)) == 40


def test_a_rerun_does_nothing_or_names_what_changed(model, tmp_path):
    documents = corpus(20)
    build_index(model, documents, tmp_path)
    before = snapshot(tmp_path)
    build_index(model, documents, tmp_path)
    with pytest.raises(InputError, match="had 20 documents and now has 19"):
        build_index(model, documents[1:], tmp_path)
    with pytest.raises(InputError, match="corpus's texts"):
        build_index(model, [documents[0]._replace(text="x"), *documents[1:]], tmp_path)
    with pytest.raises(InputError, match="--split-long"):
        build_index(model, documents, tmp_path, split_long=True)
    with pytest.raises(InputError, match="passage_max_length"):
        build_index(DenseRetriever.from_backbone(tmp_path / "encoder", passage_max_length=9), documents, tmp_path)
    assert len(Index.open(tmp_path, DenseRetriever.from_backbone(tmp_path / "encoder", query_prompt="other "))) == 20
    with torch.no_grad():
        next(model.parameters()).add_(0.1)
    with pytest.raises(InputError, match="passage weights"):
        Index.open(tmp_path, model)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", ["notes.txt", "index.json", "encoder"])
def test_a_folder_with_other_work_is_left_alone(model, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        build_index(model, corpus(2), tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, "{}")]


def test_a_bad_corpus_leaves_nothing_behind(model, tmp_path):
    with pytest.raises(InputError):
        build_index(model, [], tmp_path / "index")
    assert not list(tmp_path.iterdir())


def test_a_second_writer_a_damaged_shard_and_a_newer_format_are_refused(model, tmp_path):
    build_index(model, corpus(2), tmp_path)
    with FileLock(tmp_path / ".index-locks" / "writer"), pytest.raises(InputError, match="Another job"):
        add_documents(tmp_path, corpus(3))
    next(tmp_path.rglob("*.vectors.arrow")).write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        Index.open(tmp_path).search("owl")
    manifest = tmp_path / "index.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="version 99"):
        Index.open(tmp_path)


SCRIPT = """
import os, signal, sys
from cocondenser.retrieval import build_index, encoding, index_writer
assert not {"torch", "faiss", "bm25s", "datasets"} & set(sys.modules)
sys.modules["faiss"] = None
encoding.SHARD_DOCUMENTS = 16
model, corpus, output = sys.argv[1:]
encode_shard, rank = index_writer.encode_shard, os.environ.get("RANK")

def watched(encoder, documents, *rest):
    if rank is None and documents[0].id == "032":
        os.kill(os.getpid(), signal.SIGKILL)
    print(f"{rank}:{documents[0].id}", flush=True)
    return encode_shard(encoder, documents, *rest)

index_writer.encode_shard = watched
assert len(build_index(model, corpus, output).search("owl", 3)) == 3
"""


def test_a_killed_build_is_finished_by_two_processes_with_every_id_once(model, tmp_path):
    documents, output = corpus(70), tmp_path / "index"
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "corpus.jsonl").write_text("\n".join(json.dumps(document._asdict()) for document in documents))
    (tmp_path / "build.py").write_text(SCRIPT)
    job = [tmp_path / name for name in ("build.py", "model", "corpus.jsonl", "index")]
    options = {"capture_output": True, "text": True, "timeout": 200, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    killed = subprocess.run([sys.executable, *job], **options)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    with pytest.raises(InputError, match="unfinished"):
        Index.open(output)

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = f"-m torch.distributed.run --nnodes 1 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    resumed = subprocess.run([sys.executable, *launcher.split(), *job], **options)
    assert resumed.returncode == 0, resumed.stderr
    assert all(shard in resumed.stdout for shard in ("0:032", "1:048", "0:064"))
    assert ":000" not in resumed.stdout and ":016" not in resumed.stdout
    assert list(Index.open(output).ids()) == [document.id for document in documents]
    assert_exact(Index.open(output).search_many(QUERIES, 70), model, documents, 70)


@pytest.mark.parametrize("split_long", [False, True])
def test_parquet_rows_hold_each_texts_vector_and_are_never_overwritten(model, tmp_path, split_long):
    import pyarrow.parquet as pq

    documents, path = corpus(20, 30), tmp_path / "vectors.parquet"
    summary = encode_corpus(model, documents, path, split_long=split_long)
    rows = pq.read_table(path).to_pydict()
    assert list(dict.fromkeys(rows["id"])) == [document.id for document in documents]
    assert (len(rows["id"]) > 20) == split_long
    torch.testing.assert_close(torch.tensor(rows["vector"]), model.encode_passages(rows["text"], rows["title"]))
    assert (summary["dimension"], summary["query_prompt"]) == (model.dimension, "ask ")
    assert list(tmp_path.iterdir()) == [path]
    assert encode_corpus(model, documents, path, split_long=split_long) == summary
    with pytest.raises(InputError, match="Changed: the corpus"):
        encode_corpus(model, documents[1:], path, split_long=split_long)
    path.write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        encode_corpus(model, documents, path)


def test_the_commands_index_and_search(tiny_backbone, tmp_path, monkeypatch, capsys):
    def run(command):
        return main(command.split()), capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    text = "[red]owl \x1b[2J"
    (tmp_path / "corpus.jsonl").write_text(json.dumps({"id": "007", "text": text}))
    (tmp_path / "queries.tsv").write_text("q1\tred fox\nq2\towl\n")
    assert run(f"index --model {tiny_backbone} --corpus corpus.jsonl --output index")[0] == 0
    (hit,) = json.loads(run("search --index index --query owl --json")[1])["hits"]
    assert hit == {"id": "007", "score": hit["score"], "title": "", "text": text}
    shown = run("search --index index --query owl")[1]
    assert "[red]owl" in shown and "\x1b" not in shown
    assert [run("search --index index --queries queries.tsv --output run")[0] for _ in range(2)] == [0, 2]
    assert read_run("run")["q2"] == pytest.approx({"007": hit["score"]}, rel=1e-4)
    assert run("search --index nowhere --query owl")[0] == run("search --index index --query a --nprobe 2")[0] == 2
