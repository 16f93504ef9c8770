"""What is timed, on which model and input, and against which peer's settings."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import authors
import ours
import peers
from commands import command, script
from race import Contender

SMALL, MINILM, CROSS, BASE = "small BERT", "MiniLM", "MiniLM cross-encoder", "BERT-base"
ST, AUTHORS = "sentence-transformers", "the authors' algorithm"


@dataclass
class Row:
    work: str
    model: str
    input: str
    ours: Contender
    peer: str = ""
    settings: dict[str, Contender] = field(default_factory=dict)
    target: float = 1.0  # the least speed-up; for a row without a peer, the most seconds
    sizes: tuple[int, ...] = (1, 1)  # documents, queries and, if it needs one, the depth of a run
    options: dict[str, Any] = field(default_factory=dict)
    precision: str | None = None  # of our products, where it is not the device's default
    needs: tuple[str, ...] = ()  # modules without which it is left out
    interface: str = "Python"
    headline: str = ""  # its label in the README's chart

    @property
    def name(self) -> str:
        return f"{self.work}, {self.model}, {self.input} ({self.interface})"


def pretraining(
    objective: str, model: str, documents: int, chunks: tuple[int, ...], target: float = 2, **own: Any
) -> Row:
    options = {"objective": objective, "batch_size": documents, "full_length": own.pop("full_length", False)}
    names = {"cocondenser": "coCondenser", "cotmae": "CoT-MAE", "retromae": "RetroMAE", "ict": "ICT"}
    work = names.get(objective, objective.capitalize()) + " update" + own.pop("note", "")
    paired = objective in ("ict", "crop")
    settings = {"one pass" if paired else f"chunks of {n}": partial(authors.pretrain, chunk_rows=n) for n in chunks}
    size = (4 * documents, 1)
    return Row(
        work, model, f"{documents:,} documents", partial(ours.pretrain, **own), AUTHORS, settings, target, size, options
    )


def finetuning(
    work: str, model: str, queries: int, mini_batches: tuple[int, ...], target: float = 2.5, **own: Any
) -> Row:
    """A mini-batch of 0 is the plain loss, and one of 1,000 or more counts tokens."""
    options = {"batch_size": queries, "max_length": 220 if own.get("ranker") == "colbert" else 256}
    options |= {name: own.pop(name) for name in ("ranker", "tuning") if name in own}
    settings: dict[str, Contender] = {}
    for size in mini_batches:
        name = f"{size:,} tokens at a time" if size >= 1000 else f"mini-batches of {size}" if size else "one pass"
        settings[name] = partial(peers.finetune, **{"tokens" if size >= 1000 else "mini_batch": size})
    size, mine = (2 * queries, queries), partial(ours.finetune, **own)
    return Row(
        work, model, f"{queries:,} queries", mine, ST, settings, target, size, options, needs=("sentence_transformers",)
    )


def inference(
    work: str,
    function: str,
    model: str,
    input: str,
    sizes: tuple[int, int],
    batches: tuple[int, ...],
    target: float,
    **options: Any,
) -> Row:
    precision = options.pop("precision", None)
    mine = partial(getattr(ours, function), **{"precision": precision} if precision else {})
    settings = {f"batches of {size}": partial(getattr(peers, function), batch_size=size) for size in batches}
    options = ({} if model == CROSS else {"max_length": 220 if options.get("ranker") else 256}) | options
    needs = ("sentence_transformers", *{"mine": ["datasets"], "encode_and_search": ["faiss"]}.get(function, []))
    return Row(work, model, input, mine, ST, settings, target, sizes, options, precision, needs)


def passages(model: str, count: int, batches: tuple[int, ...], precision: str | None = None) -> Row:
    work, target = (f"Encoding in {precision}", 2) if precision else ("Encoding", 1.25)
    return inference(
        work, "encode_passages", model, f"{count:,} passages", (count, 1), batches, target, precision=precision
    )


def queries(model: str, count: int, batches: tuple[int, ...]) -> Row:
    return inference("Encoding", "encode_queries", model, f"{count:,} queries", (16, count), batches, 1)


def single_queries(model: str) -> Row:
    return inference("Encoding", "encode_queries", model, "20 queries, singly", (16, 20), (1,), 1, singly=True)


def mining(model: str, documents: int, asked: int, batches: tuple[int, ...]) -> Row:
    input = f"{asked:,} queries, {documents:,} passages"
    return inference("Mining", "mine", model, input, (documents, asked), batches, 1.25, depth=200, negatives=30)


def searching(kind: str, count: int, asked: int, **options: Any) -> Row:
    """Like ours, each of FAISS's indexes returns exact scores."""
    work, indexes = {
        "exact": ("Exact search", ["Flat"]),
        "hnsw": ("HNSW search", ["HNSW32", "HNSW32,SQfp16,RFlat"]),
        "ivfpq": ("IVF-PQ search", [f"IVF{int(count**0.5)},PQ384x4fs,RFlat"]),
    }[kind]
    input = f"{asked} queries{', singly' * ('singly' in options)}, {count:,} vectors"
    settings = {index: partial(peers.search, kind=index) for index in indexes}
    options |= {"kind": kind, "passages": count, "max_length": 16}
    return Row(work, SMALL, input, ours.search, "FAISS", settings, 1, (1, asked), options, needs=("faiss",))


def lexical(documents: int, asked: int) -> Row:
    input = f"{asked:,} queries, {documents:,} passages"
    return Row("BM25", "", input, ours.bm25, "bm25s", {"": peers.bm25}, 1, (documents, asked), needs=("bm25s",))


def from_shell(row: Row, line: str, before: str | None = None, steps: int = 1, interface: str = "CLI") -> Row:
    """The same work as a command, against the peer's last setting as a script."""
    name, setting = list(row.settings.items())[-1]
    function = getattr(setting, "func", setting)
    peer = partial(script, function=f"{function.__module__}.{function.__name__}", **getattr(setting, "keywords", {}))
    own = {"ours": partial(command, line=line, before=before), "settings": {name: peer}, "target": 1}
    input = f"{steps} x {row.input}" if steps > 1 else row.input
    return replace(row, **own, input=input, options=row.options | {"steps": steps}, interface=interface)


def alone(work: str, line: str, most_seconds: float = 0, status: int = 0, **row: Any) -> Row:
    shape = {"model": "", "input": "", "interface": "CLI"} | row
    return Row(work, ours=partial(command, line=line, status=status), target=most_seconds, **shape)


def scoring(asked: int) -> Row:
    row = alone("Scoring a run", "cocondenser evaluate --run {data}/run.trec --qrels {data}/run.qrels", 1)
    peer = partial(command, line="ir_measures {data}/run.qrels {data}/run.trec nDCG@10 RR@10 R@100")
    own = {"peer": "ir_measures", "settings": {"": peer}, "needs": ("ir_measures",)}
    return replace(row, input=f"{asked:,} queries x 1,000", sizes=(1, asked, 1000), **own)


def headline(label: str, row: Row) -> Row:
    return replace(row, headline=label)


TRAINING = "--model {model} --output {output} --batch-size {batch_size} --max-steps {steps} --dropout 0.1"
# The authors' spans and terms, and not the cheaper ones that small models have by default.
PRETRAIN = (
    f"{TRAINING} --corpus {{data}}/corpus.jsonl --max-length 128 --head-warmup 0 "
    "--query-span-rate 0 --deletion-rate 0 --mask-rate 0.15 --encoder-mlm true"
)
FINETUNE = f"{TRAINING} --train {{data}}/train.jsonl --max-length 256 --hold-out false"
ENCODE = "--model {model} --corpus {data}/corpus.jsonl --output"
LAUNCH = (
    "accelerate launch --config_file {root}/examples/accelerate/cpu.yaml --num_processes 2 {root}/examples/pretrain.py"
)

SMALL_COLLECTION = {"model": MINILM, "input": "200 passages", "sizes": (200, 50)}

ON_CPU = [
    headline("coCondenser pre-training", pretraining("cocondenser", BASE, 16, (8, 16), 3.5)),
    pretraining("cocondenser", BASE, 16, (8,), 3, note=", all recomputed", memory_gb=0, chunk_tokens=2048),
    pretraining("cocondenser", BASE, 8, (8,), 2, note=", full-length spans", full_length=True),
    pretraining("cocondenser", MINILM, 8, (4, 16)),
    pretraining("cocondenser", SMALL, 16, (2, 16)),
    pretraining("condenser", BASE, 16, (8,)),
    pretraining("cotmae", BASE, 8, (8,)),
    pretraining("retromae", BASE, 16, (8,)),
    pretraining("ict", BASE, 16, (32,)),
    pretraining("crop", BASE, 16, (32,)),
    headline("Fine-tuning", finetuning("Fine-tuning update", MINILM, 32, (0, 1024, 4))),
    finetuning("Fine-tuning update", BASE, 8, (0, 2)),
    finetuning("Fine-tuning update", SMALL, 32, (0, 2048, 8)),
    finetuning("Fine-tuning update", SMALL, 256, (0, 2048)),
    headline("LoRA", finetuning("LoRA update", MINILM, 16, (0, 1024, 4), tuning="lora")),
    headline("ColBERT", finetuning("ColBERT update", MINILM, 16, (0, 1024, 4), ranker="colbert")),
    headline("Cross-encoder", finetuning("Cross-encoder update", CROSS, 16, (1, 2, 8), ranker="monobert")),
    finetuning("TwinBERT update", MINILM, 8, (), 0, ranker="twinbert"),
    finetuning("Semi-Siamese prefix update", MINILM, 8, (), 0, tuning="ss-prefix"),
    passages(SMALL, 500, (8, 32)),
    headline("Encoding", passages(MINILM, 160, (4, 16))),
    passages(BASE, 24, (1, 4)),
    passages(SMALL, 500, (8, 32), "int8"),
    headline("Encoding in int8", passages(MINILM, 160, (4, 16), "int8")),
    passages(BASE, 24, (1, 4), "int8"),
    queries(SMALL, 2000, (64, 256)),
    queries(MINILM, 500, (64, 256)),
    *map(single_queries, (SMALL, MINILM, BASE)),
    inference("Reranking", "rerank", CROSS, "1 query x 4", (4, 1), (1, 4), 1),
    headline("Reranking", inference("Reranking", "rerank", CROSS, "1 query x 100", (100, 1), (4, 16), 1.25)),
    inference("Reranking in int8", "rerank", CROSS, "1 query x 100", (100, 1), (4, 16), 2, precision="int8"),
    inference("Late interaction", "rerank", MINILM, "20 queries x 100", (100, 20), (4, 16), 1.25, ranker="colbert"),
    mining(SMALL, 1000, 1000, (8, 32)),
    headline("Mining", mining(MINILM, 250, 100, (4, 16))),
    inference("Evaluating a model", "evaluate", SMALL, "500 queries, 1,000 passages", (1000, 500), (8, 32), 1),
    inference(
        "Encoding and search",
        "encode_and_search",
        MINILM,
        "20 queries, singly, 50,000 vectors",
        (1, 20),
        (1,),
        1,
        passages=50_000,
    ),
    searching("exact", 10_000, 20, singly=True),
    searching("exact", 100_000, 20, singly=True),
    searching("exact", 100_000, 256),
    searching("hnsw", 10_000, 256, ef_search=128),
    searching("ivfpq", 10_000, 256, nprobe=16),
    lexical(2000, 1000),
    lexical(20_000, 1000),
    from_shell(pretraining("cocondenser", SMALL, 16, (2,)), f"cocondenser pretrain {PRETRAIN}", steps=3),
    from_shell(pretraining("cocondenser", SMALL, 16, (2,)), f"{LAUNCH} {PRETRAIN}", steps=3, interface="2 processes"),
    from_shell(finetuning("Fine-tuning update", SMALL, 32, (0,)), f"cocondenser finetune {FINETUNE}", steps=2),
    from_shell(finetuning("Fine-tuning update", MINILM, 16, (4,)), f"cocondenser finetune {FINETUNE}", steps=3),
    from_shell(passages(MINILM, 10, (4,)), f"cocondenser encode {ENCODE} {{output}}.parquet"),
    from_shell(passages(MINILM, 400, (4,)), f"cocondenser index {ENCODE} {{output}}"),
    from_shell(passages(MINILM, 400, (4,), "int8"), f"cocondenser index {ENCODE} {{output}} --precision int8"),
    from_shell(
        replace(queries(MINILM, 1, (1,)), work="Search", input="1 query"),
        "cocondenser search --index {data}/index --query 'what is it'",
        before=f"cocondenser index {ENCODE} {{data}}/index",
    ),
    from_shell(
        replace(inference("Reranking", "rerank", CROSS, "1 query x 100", (100, 1), (4,), 1), sizes=(100, 1, 100)),
        "cocondenser rerank --model {model} --data {data} --run {data}/run.trec --output {output}",
    ),
    from_shell(
        mining(MINILM, 250, 100, (4,)), "cocondenser mine --model {model} --data {data} --output {output}.jsonl"
    ),
    scoring(50),
    scoring(2000),
    alone("Adapting", f"cocondenser adapt {ENCODE} {{output}}", **SMALL_COLLECTION),
    alone("Hybrid evaluation", "cocondenser evaluate --model {model} --data {data} --hybrid", **SMALL_COLLECTION),
    alone("`--help`", "cocondenser --help", 0.3),
    alone("A usage error", "cocondenser pretrain --model m --corpus {data} --output o --save-stepz 3", 0.3, status=2),
]

ON_GPU = [
    pretraining("cocondenser", BASE, 2048, (128, 256), 3),
    pretraining("cocondenser", BASE, 2048, (256,), 3, note=", compiled", torch_compile=True),
    pretraining("cocondenser", BASE, 2048, (), 0, note=", full-length spans", full_length=True),
    finetuning("Fine-tuning update", BASE, 128, (0, 16384), 3.5),
    finetuning("Fine-tuning update", BASE, 1024, (256, 32768), 3.5),
    passages(BASE, 10_000, (128, 512)),
]
