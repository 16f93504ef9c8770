"""The examples, and the code in the README, in the manual for publishing and in the cards, run on tiny models."""

import ast
import json
import re
import runpy
import shlex
import shutil
import sys

import pytest
import torch
from every_class import ROWS, build
from launching import ROOT
from markdown_it import MarkdownIt
from sentence_transformers import SentenceTransformer
from tiny import make_texts
from transformers import AutoModel

from cocondenser.cli.main import build_parser
from cocondenser.corpora import read_documents
from cocondenser.model_cards import push
from cocondenser.modeling_cocondenser import DenseRetriever
from cocondenser.recipes.options import preset_names
from cocondenser.retrieval import build_index, evaluate

PAGES = ("README.md", "docs/publishing.md", "docs/models.md", "model_cards/README.md")
SHORTEST = {"max_steps": 2, "max_minutes": 0.005}


@pytest.fixture
def workspace(hub, tiny_backbone, tiny_collection, tmp_path, monkeypatch):
    """The files and the repository that the pages take for granted."""
    work = tmp_path / "work"
    shutil.copytree(tiny_collection, work / "beir")
    monkeypatch.chdir(work)
    for name in ("corpus.jsonl", "queries.jsonl"):
        shutil.copy(tiny_collection / name, name)
    (work / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    build("dense", tiny_backbone).save_pretrained("retriever")
    build_index("retriever", "corpus.jsonl", "index", progress=False)
    push("retriever", "my-org/retriever", "v1.0.0")
    return work


def blocks(text, language):
    return [token.content for token in MarkdownIt().parse(text) if token.type == "fence" and token.info == language]


class MadeTiny(ast.NodeTransformer):
    """Swaps public models for a tiny one, and shortens training."""

    def __init__(self, backbone):
        self.backbone = str(backbone)

    def visit_Constant(self, node):
        if re.fullmatch(r"(google|distilbert|answerdotai)[\w-]*/[\w.-]+", str(node.value)):
            return ast.Constant(self.backbone)
        return ast.Constant("my-org/retriever") if str(node.value).startswith("sentence-transformers/") else node

    def visit_keyword(self, node):
        return (
            ast.keyword(node.arg, ast.Constant(SHORTEST[node.arg]))
            if node.arg in SHORTEST
            else self.generic_visit(node)
        )


@pytest.mark.parametrize("page", PAGES[:3])
def test_a_pages_python_runs(workspace, tiny_backbone, page):
    namespace = {}
    for block in blocks((ROOT / page).read_text(), "python"):
        tree = ast.fix_missing_locations(MadeTiny(tiny_backbone).visit(ast.parse(block)))
        exec(compile(tree, page, "exec"), namespace)
    assert namespace, "the page has no Python block"


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_commands_parse(page):
    lines = "".join(blocks((ROOT / page).read_text(), "bash")).replace("\\\n", " ").splitlines()
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("cocondenser ")]
    assert commands
    for words in commands:
        arguments, unknown = build_parser().parse_known_args(words)
        assert not unknown or hasattr(arguments, "more_options"), words
        assert getattr(arguments, "config", None) in (None, *preset_names()) or "." in arguments.config


def test_the_family_page_covers_every_preset():
    page = (ROOT / "model_cards/README.md").read_text()
    assert set(re.findall(r"^\| `([\w-]+)` \|", page, re.MULTILINE)) == set(preset_names())
    assert set(re.findall(r"--config ([\w-]+)", page)) >= {n for n in preset_names() if not n.startswith("protocol")}


@pytest.mark.parametrize("kind", ["cocondenser", "dense", "towers", "prefixes", "colbert"])
def test_a_published_cards_snippets_give_the_models_outputs(hub, tiny_backbone, tmp_path, kind):
    model = build(kind, tiny_backbone).eval()
    model.save_pretrained(tmp_path / "model")
    push(tmp_path / "model", "my-org/model", "v1.0.0")
    build("monobert", tiny_backbone).save_pretrained(tmp_path / "later")
    push(tmp_path / "later", "my-org/model")
    query, passages = "what is a dense retriever", ["It finds texts by their vectors.", "Rivers run to the sea."]
    if kind == "cocondenser":
        name, expected = "vectors", model.encode_tokens(model.text.passages(passages).ids, normalize=False)
    elif kind == "colbert":
        name, expected = "scores", model.score([query] * 2, passages)
    else:
        name, expected = "scores", model.encode_queries([query]) @ model.encode_passages(passages).T
    snippets = blocks(hub.repositories["my-org/model"].files("v1.0.0")["README.md"].decode(), "python")
    assert len(snippets) == (2 if kind in ("dense", "towers") else 1)
    for snippet in snippets:
        exec(snippet, namespace := {})
        torch.testing.assert_close(namespace[name], expected)


def test_the_examples_lead_from_a_corpus_to_a_search(workspace, tiny_backbone, monkeypatch, capsys):
    def run(script, *words):
        monkeypatch.setattr(sys, "argv", [script, *map(str, words)])
        capsys.readouterr()
        try:
            runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        except SystemExit as stop:
            assert not stop.code
        return capsys.readouterr().out.splitlines()

    run("pretrain.py", "--model", tiny_backbone, "--corpus", "corpus.jsonl", "--output", "pretrained", "--max-steps", 1)
    table = run("finetune.py", "--model", "pretrained", "--data", "beir", "--output", "tuned", "--max-steps", 1)
    assert table[-1].split() == ["after", "nDCG@10", f"{evaluate('tuned', 'beir').metrics['nDCG@10']:.4f}"]

    documents, retriever = list(read_documents("corpus.jsonl")), DenseRetriever.from_pretrained("tuned")
    scores = retriever.encode_passages([d.text for d in documents]) @ retriever.encode_queries(["river stone"])[0]
    hits = run("search.py", "--model", "tuned", "--corpus", "corpus.jsonl", "--index", "tuned-index", "river stone")
    assert [line.split()[1] for line in hits[1:]] == [documents[row].id for row in scores.topk(5).indices]

    texts = make_texts(3)
    for start in ("pretrained", "tuned"):
        push(start, f"my-org/{start}", "v1.0.0")
        place = ["--model", f"my-org/{start}", "--revision", "v1.0.0", "--train", "train.jsonl"]
        run("finetune_with_sentence_transformers.py", *place, "--output", f"{start}-peer", "--max-steps", 2)
        vectors = SentenceTransformer(f"{start}-peer").encode(texts, convert_to_tensor=True, normalize_embeddings=True)
        before = DenseRetriever.from_backbone(start).encode_passages(texts)
        assert 1e-5 < (vectors - before).abs().max() < 0.02  # it began with these weights and this pooling, and moved
        assert type(AutoModel.from_pretrained(f"{start}-peer", trust_remote_code=True)).__name__ == "BertModel"
