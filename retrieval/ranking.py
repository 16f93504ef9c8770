"""Exact inner-product search over blocks of vectors. It works without FAISS."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ..corpora import Run
from ..modeling_cocondenser.errors import InputError

if TYPE_CHECKING:
    import torch

SCORES_AT_ONCE = 1 << 23
FEW_QUERIES = 16  # below which it is quicker to stream the vectors past the queries

Ranking: TypeAlias = dict[int, float]
"""One query's hits, best first: each document's row in the corpus, and its score."""


@dataclass(frozen=True)
class Block:
    """The vectors of consecutive documents. Document `n` owns `vectors[offsets[n] : offsets[n + 1]]`."""

    vectors: np.ndarray  # (passages, dimension), float32
    offsets: np.ndarray  # (documents + 1,)

    @property
    def documents(self) -> int:
        return len(self.offsets) - 1


def check_top_k(top_k: int) -> None:
    if top_k < 1:
        raise InputError(f"top_k is {top_k}; ask for at least 1 hit.")


def rank_exactly(queries: torch.Tensor, blocks: Iterable[Block], top_k: int) -> Iterator[Ranking]:
    """Score each document by its best passage, on the device of `queries`: (queries, dimension), float32."""
    best_scores, best_rows = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)
    first_row = 0
    for block in blocks:
        kept = min(top_k, first_row + block.documents)
        old_scores, old_rows = best_scores, best_rows
        if kept > best_scores.shape[1]:
            best_scores = np.empty((len(queries), kept), np.float32)
            best_rows = np.empty((len(queries), kept), np.int64)
        step = max(1, SCORES_AT_ONCE // len(block.vectors))
        for start in range(0, len(queries), step):
            batch = slice(start, start + step)
            if queries.device.type != "cpu":
                scores, rows = _best_on_accelerator(queries[batch], block, min(top_k, block.documents))
            else:
                floors = old_scores[batch].min(axis=1, keepdims=True) if first_row >= top_k else None
                scores, rows = _best_on_cpu(queries[batch], block, min(top_k, block.documents), floors)
            best_scores[batch], places = largest(np.hstack([old_scores[batch], scores]), kept)
            best_rows[batch] = np.take_along_axis(np.hstack([old_rows[batch], rows + first_row]), places, axis=1)
        first_row += block.documents
    for query_scores, query_rows in zip(best_scores, best_rows, strict=True):
        order = np.lexsort((query_rows, -query_scores))
        yield dict(zip(query_rows[order].tolist(), query_scores[order].tolist(), strict=True))


def largest(scores: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's largest values and their columns, in no order."""
    columns = np.argpartition(scores, -count, axis=1)[:, -count:]
    return np.take_along_axis(scores, columns, axis=1), columns


def _scores(queries: torch.Tensor, block: Block) -> torch.Tensor:
    """In fp32, even inside a trainer's mixed precision. NumPy's threads would spin on, and slow the encoder."""
    import torch

    from ..modeling_cocondenser.products import product

    vectors = torch.from_dlpack(block.vectors).to(queries.device)
    with torch.autocast(queries.device.type, enabled=False):
        return product(vectors, queries).T if len(queries) < FEW_QUERIES else product(queries, vectors)


def _best_on_cpu(
    queries: torch.Tensor, block: Block, count: int, floors: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """A score at or below its query's floor may be left out, and -inf then fills its place."""
    # On a CPU, NumPy selects several times as fast as torch.topk.
    scores = _scores(queries, block).numpy()
    if scores.shape[1] > block.documents:
        scores = np.maximum.reduceat(scores, block.offsets[:-1], axis=1)
    if floors is None:
        return largest(scores, count)
    # Few scores beat the hits so far, and finding those costs far less than selecting among all.
    owners, columns = np.divmod(np.flatnonzero(scores > floors), block.documents)
    places = np.arange(len(owners)) - np.searchsorted(owners, np.arange(len(scores)))[owners]
    if (width := places.max(initial=0) + 1) > 4 * count:
        return largest(scores, count)
    best, rows = np.full((len(scores), width), -np.inf, np.float32), np.zeros((len(scores), width), np.int64)
    best[owners, places], rows[owners, places] = scores[owners, columns], columns
    return best, rows


def _best_on_accelerator(queries: torch.Tensor, block: Block, count: int) -> tuple[np.ndarray, np.ndarray]:
    import torch

    scores = _scores(queries, block)
    if scores.shape[1] > block.documents:
        owners = torch.tensor(np.repeat(np.arange(block.documents), np.diff(block.offsets)), device=scores.device)
        best = scores.new_full((len(scores), block.documents), -torch.inf)
        scores = best.scatter_reduce_(1, owners.expand_as(scores), scores, "amax")
    scores, rows = scores.topk(count, sorted=False)
    return scores.cpu().numpy(), rows.cpu().numpy()


def to_run(query_ids: Iterable[str], rankings: Iterable[Ranking], document_id: Callable[[int], str]) -> Run:
    return {
        query_id: {document_id(row): score for row, score in ranking.items()}
        for query_id, ranking in zip(query_ids, rankings, strict=True)
    }
