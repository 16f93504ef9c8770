"""Evaluate a run, or a model on a collection, and record what the numbers rest on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from ..corpora import Collection, Columns, open_collection, report_missing_documents, write_run
from ..modeling_cocondenser.errors import InputError
from .evaluation_inputs import (
    CorpusSource,
    QrelsSource,
    QueriesSource,
    RunSource,
    as_documents,
    as_run,
    require_new_file,
)
from .scoring import Evaluation, Scorer

if TYPE_CHECKING:
    from .encoding import Model


def evaluate_run(
    run: RunSource,
    qrels: QrelsSource | None = None,
    metrics: str | Sequence[str] | None = None,
    *,
    corpus: CorpusSource | None = None,
    **scoring: Any,
) -> Evaluation:
    """Score a run against judgements, or against `answers` looked up in `corpus`. `scoring` goes to `Scorer`.

    >>> evaluate_run({"q": {"a": 0.9, "b": 0.4}}, {"q": {"b": 1}}, ["RR@10"]).metrics
    {'RR@10': 0.5}
    """
    return Scorer(qrels, metrics, **scoring).score(as_run(run), corpus)


def evaluate_model(
    model: Model,
    corpus: CorpusSource,
    queries: QueriesSource,
    qrels: QrelsSource | None = None,
    metrics: str | Sequence[str] | None = None,
    *,
    top_k: int | None = None,
    split_long: bool = False,
    hybrid: bool = False,
    bm25_weight: float | None = None,
    precision: str | None = None,
    output: str | PathLike[str] | None = None,
    progress: bool = True,
    **scoring: Any,
) -> Evaluation:
    """Search `corpus` for the labelled queries and score the run, saving it as `output` if that is given."""
    from .one_shot import retrieve

    if output is not None:
        require_new_file(output, "--output")
    scorer = Scorer(qrels, metrics, **scoring)
    texts = scorer.labelled_queries(queries)
    top_k = scorer.depth if top_k is None else top_k
    if top_k < max(measure.cutoff or 1 for measure in scorer.measures):
        raise InputError(f"--top-k {top_k} is below a cut-off in --metrics; raise it or leave it out.")
    if scorer.answers and isinstance(corpus, Iterator):
        corpus = list(corpus)  # it is read again for the answers

    retrieved = retrieve(
        model,
        as_documents(corpus, scorer.columns),
        texts,
        top_k + scorer.exclude_self,
        split_long=split_long,
        hybrid=hybrid,
        bm25_weight=bm25_weight,
        precision=precision,
        progress=progress,
    )
    run = scorer.counted_results(retrieved.run, top_k)
    if output is not None:
        write_run(run, output)
    evaluation = scorer.score(run, corpus)
    evaluation.counts["missing_documents"] = len(report_missing_documents(scorer.qrels, retrieved.document_ids))
    evaluation.settings.update(
        retrieved.settings,
        top_k=top_k,
        documents=len(retrieved.document_ids),
        truncated_share=retrieved.truncated_share,
    )
    return evaluation


def evaluate(
    model: Model,
    data: str | PathLike[str] | Collection,
    split: str = "test",
    metrics: str | Sequence[str] | None = None,
    *,
    columns: Columns | None = None,
    **options: Any,
) -> Evaluation:
    """Evaluate "bm25", a model's name or folder, or a retriever on a collection. `options` go to `evaluate_model`."""
    collection = data if isinstance(data, Collection) else open_collection(data, columns)
    evaluation = evaluate_model(
        model, collection, collection.queries(split), collection.qrels(split), metrics, columns=columns, **options
    )
    evaluation.settings["split"] = split
    return evaluation
