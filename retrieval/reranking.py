"""Reordering a run's candidates with any ranker of ours, or any cross-encoder on the Hub."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..corpora import Columns, Document, Run
from ..corpora.values import list_some
from ..modeling_cocondenser.errors import InputError
from .evaluation_inputs import CorpusSource, QueriesSource, RunSource, as_documents, as_queries, as_run
from .measures import top_documents
from .precision import check_precision, texts_of, with_precision
from .processes import process_state
from .ranking import check_top_k

logger = logging.getLogger(__name__)

PAIRS_PER_PROGRESS_STEP = 2048
QUERY_ROOM = 64  # tokens kept free in each part of a long document that a cross-encoder reads
TRUNCATION_SAMPLE = 256


def load_ranker(model: Any) -> Any:
    """Anything with `score`, from a name or folder, on this process's device."""
    if not isinstance(model, str | os.PathLike):
        return model
    from ..modeling_cocondenser import DenseRetriever, MonoBertRanker
    from ..modeling_cocondenser.loading import load_config, own_class
    from ..modeling_cocondenser.modeling_monobert import STOCK_HEADS, is_cross_encoder
    from .stock_cross_encoder import StockCrossEncoder

    name = os.fspath(model)
    kind = own_class(name)
    if kind is None and is_cross_encoder(config := load_config(name)):
        kind = MonoBertRanker if config.model_type in STOCK_HEADS else StockCrossEncoder
    return (kind or DenseRetriever).from_backbone(name).to(process_state().device)


def rerank(
    model: Any,
    run: RunSource,
    corpus: CorpusSource,
    queries: QueriesSource,
    top_k: int = 100,
    *,
    split_long: bool = False,
    columns: Columns | None = None,
    precision: str | None = None,
    progress: bool = True,
) -> Run:
    """Each query's `top_k` candidates with new scores, best first. `split_long` scores a document's best part."""
    check_top_k(top_k)
    check_precision(precision)
    candidates = {query: top_documents(scores, top_k) for query, scores in as_run(run).items()}
    texts = as_queries(queries, columns)
    if missing := [query for query in candidates if query not in texts]:
        raise InputError(f"{len(missing)} of the run's queries have no text: {list_some(missing)}. Check --queries.")
    needed = {id_ for ids in candidates.values() for id_ in ids}
    documents = {document.id: document for document in as_documents(corpus, columns) if document.id in needed}
    if missing := sorted(needed - documents.keys()):
        raise InputError(f"{len(missing)} of the run's documents are not in the corpus: {list_some(missing)}.")
    pairs = list(islice(((query, id_) for query, ids in candidates.items() for id_ in ids), PAIRS_PER_PROGRESS_STEP))
    sample = texts_of([documents[id_] for _, id_ in pairs]), [texts[query] for query, _ in pairs]
    ranker = with_precision(load_ranker(model), precision, *sample)
    if progress and not split_long:
        _report_truncation(ranker, list(islice(documents.values(), TRUNCATION_SAMPLE)))
    return score_candidates(ranker, candidates, documents, texts, split_long, progress)


def score_candidates(
    ranker: Any,
    candidates: Mapping[str, Sequence[str]],
    documents: Mapping[str, Document],
    queries: Mapping[str, str],
    split_long: bool = False,
    progress: bool = False,
) -> Run:
    """Under a launcher, each process scores a share, and all get the whole run."""
    from accelerate.utils import gather_object

    state = process_state()
    # By document, so that a bi-encoder meets all of a document's queries at once.
    pairs = sorted((id_, query) for query, ids in candidates.items() for id_ in ids)
    size = min(PAIRS_PER_PROGRESS_STEP, max(1, -(-len(pairs) // state.num_processes)))
    scores: list[float] = []
    with tqdm(
        desc="Reranking", total=len(pairs), unit=" pairs", disable=not progress or state.process_index > 0
    ) as bar:
        for start in range(0, len(pairs), size * state.num_processes):
            own = pairs[(first := start + size * state.process_index) : first + size]
            asked, found = [queries[query] for _, query in own], [documents[id_] for id_, _ in own]
            scores += gather_object(_scores(ranker, asked, found, split_long) if own else [])
            bar.update(len(scores) - bar.n)
    if not np.isfinite(scores).all():
        raise InputError("The model gives scores that are NaN or infinite. Use a checkpoint that has not diverged.")
    run: Run = {query: {} for query in candidates}
    for place in np.argsort(np.negative(scores), kind="stable").tolist():
        run[pairs[place][1]][pairs[place][0]] = scores[place]
    return run


def _scores(ranker: Any, queries: list[str], documents: list[Document], split_long: bool) -> list[float]:
    texts, titles = [document.text for document in documents], [document.title for document in documents]
    if not split_long:
        return ranker.score(queries, texts, titles).tolist()
    parts = ranker.text.split_passages(texts, titles, reserved=1 if ranker.is_bi_encoder else QUERY_ROOM)
    owners = [owner for owner, own in enumerate(parts) for _ in own]
    scores = ranker.score(
        [queries[n] for n in owners], [part for own in parts for part in own], [titles[n] for n in owners]
    )
    return np.maximum.reduceat(scores.numpy(), np.searchsorted(owners, range(len(parts)))).tolist()


def _report_truncation(ranker: Any, sample: list[Document]) -> None:
    limit = ranker.settings.document_max_length or ranker.settings.passage_max_length
    lengths = [len(ids) for ids in ranker.text.pieces(texts_of(sample))]
    if cut := sum(max(0, length - limit) for length in lengths):
        logger.info(
            f"About {cut / sum(lengths):.0%} of the documents' tokens lie past the limit of {limit} and are cut off. "
            "--split-long scores long documents by their best passage instead."
        )
