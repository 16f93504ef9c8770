"""HNSW and IVF-PQ. FAISS proposes candidates, and the stored vectors give them their exact scores."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from ..modeling_cocondenser.errors import InputError
from .manifest import Approximation, replacing
from .ranking import Ranking, largest, rank_exactly
from .shards import Shards

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

SEARCH_SETTING = {"exact": None, "hnsw": "ef_search", "ivfpq": "nprobe"}
TRIED_VALUES = {"hnsw": (64, 128, 256, 512, 1024, 2048), "ivfpq": (8, 16, 32, 64, 128, 256, 512, 1024)}
TARGET_RECALL = 0.95
RECALL_DEPTH = 10
RECALL_QUERIES = 200
IVFPQ_MIN_PASSAGES = 1000
QUERIES_AT_ONCE = 256


def check_search_settings(kind: str, settings: Mapping[str, int]) -> None:
    if kind not in SEARCH_SETTING:
        raise InputError(f"There is no index kind {kind!r}. Choose from {', '.join(SEARCH_SETTING)}.")
    for name, value in settings.items():
        if name != SEARCH_SETTING[kind]:
            raise InputError(
                f"{name!r} is not a setting of {kind} search, which takes {SEARCH_SETTING[kind] or 'none'}."
            )
        if not isinstance(value, int) or not 1 <= value < 2**31:
            raise InputError(f"{name} is {value!r}; give a whole number from 1 to {2**31 - 1}.")


class ApproximateIndex:
    def __init__(self, kind: str, faiss_index: Any, shards: Shards) -> None:
        self.kind, self._faiss, self._shards = kind, faiss_index, shards

    @classmethod
    def create(cls, kind: str, shards: Shards) -> ApproximateIndex:
        """A trained index that is still empty."""
        import faiss

        dimension = shards.all[0].block.vectors.shape[1]
        if kind == "hnsw":
            index: Any = faiss.index_factory(dimension, "HNSW32,SQfp16", faiss.METRIC_INNER_PRODUCT)
            index.hnsw.efConstruction = 80
            return cls(kind, index, shards)
        if shards.passages < IVFPQ_MIN_PASSAGES:
            raise InputError(
                f"IVF-PQ needs {IVFPQ_MIN_PASSAGES:,} passages to train on, and there are {shards.passages:,}. "
                "Rerun with --kind exact; the vectors are kept."
            )
        lists = min(math.isqrt(shards.passages), shards.passages // 40)
        codes = dimension // math.gcd(dimension, 2)
        index = faiss.index_factory(dimension, f"IVF{lists},PQ{codes}x4fs", faiss.METRIC_INNER_PRODUCT)
        sample = np.linspace(0, shards.passages - 1, 40 * lists, dtype=int)
        logger.info(f"Training IVF-PQ with {lists:,} lists.")
        index.train(shards.vectors(sample) - _centre(shards))
        return cls(kind, index, shards)

    @classmethod
    def read(cls, kind: str, path: Path, shards: Shards, writable: bool = False) -> ApproximateIndex:
        import faiss

        try:
            return cls(kind, faiss.read_index(str(path), 0 if writable else faiss.IO_FLAG_MMAP_IFC), shards)
        except RuntimeError:
            raise InputError(f"{path} is missing or damaged. Rerun `index` with --kind exact, then {kind}.") from None

    def write(self, path: Path) -> None:
        import faiss

        with replacing(path) as unfinished, unfinished.open("wb") as file:
            faiss.write_index(self._faiss, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined]

    def add_missing(self, progress: bool) -> None:
        """Add the shards that come after those it already holds."""
        centre, seen, held = _centre(self._shards), 0, self._faiss.ntotal
        with tqdm(
            desc=f"Building {self.kind}", total=self._shards.passages - held, unit=" vectors", disable=not progress
        ) as bar:
            for block in self._shards.blocks():
                seen += len(block.vectors)
                if seen > held:
                    self._faiss.add(block.vectors - centre)
                    bar.update(len(block.vectors))

    def tune(self, queries: torch.Tensor, search_settings: Mapping[str, int]) -> Approximation:
        """Measure recall with the given settings, or find the cheapest that reach the target."""
        exact = list(rank_exactly(queries, self._shards.blocks(), RECALL_DEPTH))
        tried = []
        for value in search_settings.values() or TRIED_VALUES[self.kind]:
            settings = {str(SEARCH_SETTING[self.kind]): value}
            found = self.rank(queries.cpu().numpy(), RECALL_DEPTH, settings)
            recall = float(np.mean(list(map(_recall, found, exact))))
            tried.append(Approximation(self.kind, settings, recall, tuned=not search_settings))
            if recall >= TARGET_RECALL:
                break
        best = max(tried, key=lambda approximation: approximation.recall)
        if best.recall < TARGET_RECALL:
            logger.warning(f"{self.kind} finds only {best.recall:.0%} of the exact top 10. `search --exact` finds all.")
        return best

    def rank(self, queries: np.ndarray, top_k: int, search_settings: Mapping[str, int]) -> Iterator[Ranking]:
        """`queries`: (queries, dimension), float32."""
        (effort,) = search_settings.values()
        # Compressed scores misorder close neighbours, IVF-PQ's so much that a wider probe must also rescore more.
        wanted = min(top_k + 10 if self.kind == "hnsw" else 4 * top_k + 32 * effort, self._shards.passages)
        for start in range(0, len(queries), QUERIES_AT_ONCE):
            batch = queries[start : start + QUERIES_AT_ONCE]
            for query, (ranking, is_full) in zip(batch, self._search(batch, top_k, wanted, effort), strict=True):
                # A few long documents can fill the list with their passages.
                asked = wanted
                while len(ranking) < top_k and is_full and asked < self._shards.passages:
                    asked = min(4 * asked, self._shards.passages)
                    ((ranking, is_full),) = self._search(query[None], top_k, asked, effort)
                yield ranking

    def _search(self, queries: np.ndarray, top_k: int, count: int, effort: int) -> Iterator[tuple[Ranking, bool]]:
        """Each query's best documents among `count` candidate passages, and whether FAISS found that many."""
        import faiss

        if self.kind == "hnsw":
            parameters: Any = faiss.SearchParametersHNSW()
            parameters.efSearch = min(max(effort, count), self._shards.passages)
        else:
            parameters = faiss.SearchParametersIVF()
            parameters.nprobe = min(effort, self._faiss.nlist)
        queries = np.ascontiguousarray(queries, np.float32)
        _, found = self._faiss.search(queries, count, params=parameters)
        scores, are_full = self._shards.scores(queries, found), found[:, -1] >= 0  # FAISS pads with -1
        is_split = self._shards.is_split
        if not is_split and count > 2 * top_k:
            scores, places = largest(scores, top_k)
            found = np.take_along_axis(found, places, axis=1)
        order = np.lexsort((found, -scores))
        found, scores = (np.take_along_axis(values, order, axis=1) for values in (found, scores))
        for rows, own, is_full in zip(found, scores, are_full.tolist(), strict=True):
            owners = self._shards.owners(rows[rows >= 0])
            best = np.sort(np.unique(owners, return_index=True)[1])[:top_k] if is_split else slice(top_k)
            yield dict(zip(owners[best].tolist(), own[best].tolist(), strict=False)), is_full


def recall_queries(shards: Shards) -> list[str]:
    """Stand-ins for real queries: a dozen words from the middle of evenly spaced documents."""
    rows = np.linspace(0, shards.documents - 1, min(RECALL_QUERIES, shards.documents), dtype=int)
    texts = [document.text or document.title for document in map(shards.document, rows.tolist())]
    return [text[max(len(text) // 2 - 40, 0) :][:80] for text in texts]


def _centre(shards: Shards) -> np.ndarray:
    """Shifting every passage by one vector changes no ranking, and centred vectors cluster and compress better.

    The first shard never changes, so documents added later get the same shift.
    """
    return shards.all[0].block.vectors.mean(axis=0)


def _recall(found: Ranking, exact: Ranking) -> float:
    """The share of the exact hits found. One that ties with the last of them, as a duplicate does, counts."""
    last = min(exact.values())
    return sum(row in exact or score >= last - 1e-6 * abs(last) for row, score in found.items()) / len(exact)
