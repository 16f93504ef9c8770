"""The texts and the models that the rows run on."""

import json
from functools import cached_property
from pathlib import Path
from random import Random

import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertTokenizer

from cocondenser.corpora import open_collection
from cocondenser.corpora.docstrings import write_docstring_collection

# Hub name, layers, hidden size and heads.
MODELS = {
    "small BERT": ("google/bert_uncased_L-2_H-128_A-2", 2, 128, 2),
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", 6, 384, 12),
    "MiniLM cross-encoder": ("cross-encoder/ms-marco-MiniLM-L6-v2", 6, 384, 12),
    "BERT-base": ("google-bert/bert-base-uncased", 12, 768, 12),
}
VOCABULARY_SIZE = 30522
MS_MARCO_PASSAGES = 8_841_823


class Workload:
    """`data` is a BEIR folder, or None for Python's docstrings. With `random_weights`, nothing is downloaded."""

    def __init__(self, data: str | None, scratch: Path, random_weights: bool) -> None:
        self.scratch, self.random_weights = scratch, random_weights
        if data is None:
            write_docstring_collection(scratch / "docstrings")
        collection = open_collection(data or scratch / "docstrings")
        documents, queries, qrels = collection.documents("test"), collection.queries("test"), collection.qrels("test")
        asked = {document: text for query, text in queries.items() for document in qrels[query]}
        texts = {f"{document.title} {document.text}".strip(): asked.get(document.id) for document in documents}
        self.pool = [(query or _opening(text), text) for text, query in texts.items() if len(text.split()) >= 8]
        Random(0).shuffle(self.pool)
        if data is None:  # two docstrings are about as long as a passage
            self.pool = [(query, f"{text} {self.pool[n - 1][1]}") for n, (query, text) in enumerate(self.pool)]

    def pairs(self, count: int) -> list[tuple[str, str]]:
        """Queries with their documents. Past the collection's size, halves of two documents make a new one."""
        pairs, rng = self.pool[:count], Random(1)
        while len(pairs) < count:
            first, second = (text.split() for _, text in rng.sample(self.pool, 2))
            text = " ".join(first[len(first) // 2 :] + second[: len(second) // 2])
            pairs.append((f"{_opening(text)} {rng.choice(second)}", text))
        return pairs

    def write(self, folder: Path, documents: int, queries: int, run_depth: int = 0) -> None:
        """Query n's positive is document n, and its negative is counted from the other end."""
        pairs = self.pairs(max(documents, queries))
        corpus = [{"_id": f"d{n}", "text": text} for n, (_, text) in enumerate(pairs[:documents])]
        asked = [{"_id": f"q{n}", "text": query} for n, (query, _) in enumerate(pairs[:queries])]
        rows = [
            {"query": query, "positive": text, "negative": pairs[-1 - n][1]}
            for n, (query, text) in enumerate(pairs[:queries])
        ]
        (folder / "qrels").mkdir(parents=True)
        for name, records in (("corpus", corpus), ("queries", asked), ("train", rows)):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        for split in ("train", "test"):
            judged = "".join(f"q{n}\td{n}\t1\n" for n in range(min(documents, queries)))
            (folder / f"qrels/{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + judged)
        _write_run(folder, queries, run_depth, MS_MARCO_PASSAGES if run_depth > documents else documents)

    def model(self, name: str) -> str:
        """A folder, so that no request to the Hub is timed."""
        hub_name, layers, size, heads = MODELS[name]
        if not self.random_weights:
            return snapshot_download(hub_name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        if not (folder := self.scratch / name).exists():
            torch.manual_seed(0)
            shape = {"hidden_size": size, "num_hidden_layers": layers, "num_attention_heads": heads}
            config = BertConfig(vocab_size=VOCABULARY_SIZE, intermediate_size=4 * size, num_labels=1, **shape)
            (BertForSequenceClassification if "cross" in name else BertForMaskedLM)(config).save_pretrained(folder)
            self._tokenizer.save_pretrained(folder)
        return str(folder)

    @cached_property
    def _tokenizer(self) -> BertTokenizer:
        empty = BertTokenizer(model_max_length=512)
        return empty.train_new_from_iterator((text for _, text in self.pool), VOCABULARY_SIZE, show_progress=False)


def _opening(text: str) -> str:
    return " ".join(text.split()[:10])


def _write_run(folder: Path, queries: int, depth: int, corpus_size: int) -> None:
    """Without ties, which evaluators break in different ways."""
    generator = np.random.default_rng(0)
    with (folder / "run.trec").open("w") as run, (folder / "run.qrels").open("w") as qrels:
        for query in range(queries if depth else 0):
            found = generator.choice(corpus_size, depth, replace=False).tolist()
            run.writelines(f"q{query} Q0 d{row} {n + 1} {100 - n / 37:.6f} run\n" for n, row in enumerate(found))
            qrels.write(f"q{query} 0 d{found[min(depth, generator.geometric(0.03)) - 1]} 1\n")
