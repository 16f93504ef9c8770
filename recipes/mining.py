"""Hard negatives for training queries, as a file that `finetune --train` reads."""

import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..corpora import Columns, Document, Source, TrainingExample
from ..corpora.finetuning import Teacher
from ..corpora.sampling import fingerprint_of
from ..corpora.task import Task
from ..retrieval.encoding import load_encoder
from ..retrieval.evaluation_inputs import require_new_file
from ..retrieval.manifest import replacing
from ..retrieval.mining import DenseSearch, LexicalSearch, mine_negatives
from ..retrieval.precision import check_precision
from ..retrieval.processes import Processes
from ..retrieval.reranking import load_ranker
from .output import open_run_folder
from .plans import DEPTH, POOL
from .training import connect_processes, weights_digest
from .usage import check_mining

QUERIES_PER_TEACHER_CALL = 32


@dataclass
class MiningResult:
    output: str
    queries: int
    negatives: int
    short_of_negatives: int  # queries that got fewer than were asked for


def load_teacher(name: Any) -> tuple[Teacher, str]:
    """A scorer of pairs whose scores are logits, and a digest of its weights."""
    ranker = load_ranker(name)
    return lambda *pairs: ranker.score(*pairs) / ranker.settings.temperature, weights_digest(ranker)


def mine(
    model: Any,
    data: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    train: Source | None = None,
    corpus: Source | None = None,
    queries: Source | None = None,
    split: str = "train",
    negatives: int = POOL,
    depth: int = DEPTH,
    keep_negatives: bool = False,
    teacher: Any = None,
    seed: int = 42,
    columns: Columns | None = None,
    precision: str | None = None,
) -> MiningResult:
    """Write each query with `negatives` drawn from the `depth` best hits of `model`: a retriever, or "bm25".

    They replace the rows' own, unless `keep_negatives`. A `teacher` adds scores for distillation.
    `precision` is that of the corpus's encoding. An interrupted call carries on from the folder `output` + ".work".
    """
    path = check_mining(output, negatives, depth)
    check_precision(precision, model)
    processes = connect_processes({})
    processes.on_first(lambda: require_new_file(path, "--output"))
    encoder = None if model == "bm25" else load_encoder(model)
    score = None if teacher is None else load_teacher(teacher)[0]
    task = Task.read(data, train, corpus, queries, None, columns, split)

    work = path.with_name(f"{path.name}.work")
    with open_run_folder(work, processes) as folder:
        inputs = {"data": fingerprint_of(task.examples), "corpus": task.corpus.fingerprint}
        drawing = {"depth": depth, "count": negatives, "seed": seed}
        folder.claim({"job": "mine", "model": encoder and weights_digest(encoder), **inputs, **drawing})
        search = LexicalSearch(task.corpus) if encoder is None else DenseSearch(task.corpus, encoder, precision)
        mined = mine_negatives(
            search, task.corpus, task.examples, work / "hits", depth=depth, count=negatives, seed=seed
        )
        rows = list(map(with_both_pools, task.examples, mined)) if keep_negatives else mined
        Processes(work / ".locks").on_first(lambda: _write(rows, path, score))
    processes.on_first(lambda: shutil.rmtree(work))
    sizes = [len(example.negatives) for example in mined]
    return MiningResult(str(path), len(mined), sum(sizes), sum(size < negatives for size in sizes))


def with_both_pools(example: TrainingExample, mined: TrainingExample) -> TrainingExample:
    return replace(mined, negatives=list(dict.fromkeys(example.negatives + mined.negatives)))


def _write(examples: list[TrainingExample], path: Path, teacher: Teacher | None) -> None:
    def listed(passages: list[Document]) -> list[dict[str, str]]:
        return [{"docid": passage.id, "title": passage.title, "text": passage.text} for passage in passages]

    with replacing(path) as unfinished, unfinished.open("w", encoding="utf-8") as file:
        starts = range(0, len(examples), QUERIES_PER_TEACHER_CALL)
        for start in tqdm(starts, "Scoring with the teacher", unit=" blocks", disable=teacher is None):
            block = examples[start : start + QUERIES_PER_TEACHER_CALL]
            pairs = [(row.query, p.text, p.title) for row in block for p in row.positives + row.negatives]
            scores = iter(teacher(*map(list, zip(*pairs, strict=True))).tolist() if teacher else ())
            for example in block:
                row: dict[str, Any] = {"query_id": example.query_id, "query": example.query, "answers": example.answers}
                row |= {"positive_passages": listed(example.positives), "negative_passages": listed(example.negatives)}
                if teacher:
                    row["positive_scores"] = [next(scores) for _ in example.positives]
                    row["negative_scores"] = [next(scores) for _ in example.negatives]
                print(json.dumps(row), file=file)
