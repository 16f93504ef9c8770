"""Our side of each row, through the Python interface. Training is timed inside its `Trainer`, data included."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import race
import torch
from job import Job, Turns
from transformers import TrainerCallback

import cocondenser.modeling_cocondenser as modeling
from cocondenser import recipes, retrieval
from cocondenser.corpora import read_documents
from cocondenser.corpora.pretraining import PretrainingData
from cocondenser.corpora.samplers import SAMPLERS
from cocondenser.corpora.spans import window
from cocondenser.modeling_cocondenser import products
from cocondenser.modeling_cocondenser.text import Tokens
from cocondenser.recipes.plans import RANKERS
from cocondenser.retrieval.reranking import load_ranker
from cocondenser.trainers import CachedTrainingArguments, PretrainingTrainer, RetrieverTrainer, tune


@dataclass(kw_only=True)
class FullLengthSampler(SAMPLERS["cocondenser"]):
    def spans(self, document, rng: Random):
        ids = document.ids.repeat(1 + self.room // len(document.ids))
        return [self.wrap(window(ids, self.room, rng)) for _ in range(2)]


def without_onednn(contender: race.Contender, job: Job, turns: Turns) -> None:
    """As on processors where oneDNN is no quicker. Commands are not affected."""
    products.prefers_onednn = lambda: False
    contender(job, turns)


class _OneUpdatePerTurn(TrainerCallback):
    def __init__(self, turns: Turns) -> None:
        self.turns = iter(turns)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        next(self.turns)

    on_train_begin = on_step_end


def _train(kind: type, model: Any, data: Any, job: Job, turns: Turns, **arguments: Any) -> None:
    fixed = {"max_steps": 1000, "learning_rate": 2e-5, "seed": 0, "head_warmup": 0, "save_strategy": "no"}
    own = {"batch_size": job.options["batch_size"], "use_cpu": job.device == "cpu", "disable_tqdm": True}
    args = CachedTrainingArguments(tempfile.mkdtemp(dir=job.folder), **fixed, **own, **arguments)
    trainer = kind(model, args, train_dataset=data, callbacks=[_OneUpdatePerTurn(turns)])
    batches = trainer.data.batches
    race.REPORTED["tokens"] = int(next(batches(trainer.plan, [0]))["attention_mask"].sum())
    trainer.data.batches = lambda plan, numbers: batches(plan, (0 for _ in numbers))  # the peer's batch
    trainer.train()


def pretraining_data(job: Job) -> tuple[Any, PretrainingData]:
    sampler = FullLengthSampler if job.options.get("full_length") else SAMPLERS[job.options["objective"]]
    model = getattr(modeling, sampler.model_class).from_backbone(job.model)
    return model, PretrainingData.build(job.path("corpus.jsonl"), model, sampler(), hold_out=False)


def pretrain(job: Job, turns: Turns, **arguments: Any) -> None:
    _train(PretrainingTrainer, *pretraining_data(job), job, turns, **arguments)


def _ranker(job: Job) -> Any:
    settings = {"passage_max_length": job.options["max_length"]}
    if (kind := job.options.get("ranker", "dense")) == "dense":
        settings["pooling"] = "mean"  # as sentence-transformers pools a plain backbone
    return getattr(modeling, RANKERS[kind]).from_backbone(job.model, **settings)


def finetune(job: Job, turns: Turns, **arguments: Any) -> None:
    model = tune(_ranker(job), job.options.get("tuning", "full"))
    _train(RetrieverTrainer, model, job.path("train.jsonl"), job, turns, **arguments)


def _lowered(model: Any, job: Job, precision: str | None, sample: list[str], queries: list[str] | None = None) -> Any:
    if precision is None and job.device == "cpu":
        return model
    lowered = retrieval.with_precision(model.to(job.device), precision or "bf16", sample, queries)
    if lowered is model:
        raise RuntimeError("The lower precision did not pass its check against fp32.")
    return lowered


def encode_passages(job: Job, turns: Turns, precision: str | None = None) -> None:
    texts = job.texts("corpus")
    model = _lowered(_ranker(job), job, precision, texts)
    for _ in turns:
        model.encode_passages(texts)


def encode_queries(job: Job, turns: Turns) -> None:
    model, texts = _lowered(_ranker(job), job, None, job.texts("corpus")), job.texts("queries")
    for _ in turns:
        for call in [[text] for text in texts] if job.options.get("singly") else [texts]:
            model.encode_queries(call)


def rerank(job: Job, turns: Turns, precision: str | None = None) -> None:
    queries, passages = map(list, zip(*job.pairs(), strict=True))
    model = _ranker(job) if job.options.get("ranker") else load_ranker(job.model)
    model = _lowered(model, job, precision, passages, queries)
    for _ in turns:
        model.score(queries, passages)


def mine(job: Job, turns: Turns) -> None:
    model, drawing = _ranker(job).to(job.device), {name: job.options[name] for name in ("negatives", "depth")}
    for number, _ in enumerate(turns):
        recipes.mine(model, job.folder, job.path(f"mined-{number}.jsonl"), **drawing)


def evaluate(job: Job, turns: Turns) -> None:
    model = _ranker(job).to(job.device)
    for _ in turns:
        retrieval.evaluate(model, job.folder, progress=False)


def bm25(job: Job, turns: Turns) -> None:
    documents, queries = list(read_documents(job.path("corpus.jsonl"))), dict(enumerate(job.texts("queries")))
    for _ in turns:
        retrieval.BM25(documents).search(queries, 100)


class RandomVectors(modeling.DenseRetriever):
    """Stands in for an encoder, whose cost would hide the index's own."""

    dimension = 768

    def tokenize_queries(self, texts):
        return Tokens(texts, 0, 0)

    def encode_tokens(self, ids, *args, **kwargs):
        return torch.rand(len(ids), self.dimension) - 0.5


def encode_and_search(job: Job, turns: Turns) -> None:
    model, queries = _ranker(job), job.texts("queries")
    stored = {"encode_tokens": lambda ids: torch.rand(len(ids), model.dimension) - 0.5, "progress": False}
    index = retrieval.build_index(model, _numbered(job.options["passages"]), job.path("index"), **stored)
    for _ in turns:
        for query in queries:
            index.search(query)


def _numbered(count: int) -> Iterator[dict[str, str]]:
    return ({"id": f"d{row}", "text": f"passage {row}"} for row in range(count))


def search(job: Job, turns: Turns) -> None:
    model, passages, queries = _ranker(job), job.options["passages"], dict(enumerate(job.texts("queries")))
    model.__class__ = RandomVectors
    corpus = _numbered(passages)
    kind = job.options["kind"]
    settings = {name: job.options[name] for name in ("ef_search", "nprobe") if name in job.options}
    retrieval.build_index(model, corpus, job.path("index"), kind=kind, search_settings=settings, progress=False)
    ask = partial(retrieval.Index.open(job.path("index"), model).search_many, top_k=100)
    for _ in turns:
        for call in [{0: text} for text in queries.values()] if job.options.get("singly") else [queries]:
            ask(call)
