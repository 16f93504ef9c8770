"""Searching an index folder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from ..corpora import Run
from ..modeling_cocondenser.errors import InputError
from .approximate import ApproximateIndex, check_search_settings
from .bm25 import TermIndex
from .encoding import Model, encode_queries, load_encoder
from .fusion import choose_bm25_weight, fuse_all, fusion_depth
from .manifest import ENCODER, EncoderRecord, Manifest
from .ranking import Ranking, check_top_k, rank_exactly
from .shards import Shards

if TYPE_CHECKING:
    import torch

    from ..modeling_cocondenser import DenseRetriever

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hit:
    id: str
    score: float
    title: str
    text: str
    passage: str | None = None
    """The piece of the text that gave the score, in an index built with `split_long`."""


class Index:
    """An index as it stood when it was opened. Texts and vectors stay on disk and are read as needed."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self._manifest = folder, manifest
        self._shards = Shards(folder, manifest.parts)
        self.kind = manifest.kind
        self._search_settings = dict(manifest.approximation.search_settings) if manifest.approximation else {}

    @classmethod
    def open(
        cls,
        folder: str | os.PathLike[str],
        model: Model | None = None,
        *,
        exact: bool = False,
        search_settings: Mapping[str, int] | None = None,
    ) -> Index:
        """`model` replaces the index's own copy of its encoder, and must encode passages as that does.

        `exact` bypasses HNSW or IVF-PQ; `search_settings` overrides their saved `ef_search` or `nprobe`.
        """
        folder = Path(folder).absolute()
        index = cls(folder, read_finished(folder))
        if exact:
            index.kind, index._search_settings = "exact", {}
        check_search_settings(index.kind, search_settings or {})
        index._search_settings |= search_settings or {}
        if model is not None:
            index.encoder = load_encoder(model)
            if changed := index._manifest.encoder.differences(EncoderRecord.of(index.encoder)):
                raise InputError(
                    f"{folder} was built with another encoder. Changed: {'; '.join(changed)}.\n"
                    "Leave out --model to use the index's own copy, or build a new index with this model."
                )
        return index

    def __len__(self) -> int:
        return self._shards.documents

    @cached_property
    def encoder(self) -> DenseRetriever:
        return load_encoder(self.folder / ENCODER)

    @cached_property
    def _approximate(self) -> ApproximateIndex:
        return ApproximateIndex.read(self.kind, self.folder / self._manifest.faiss_file(self.kind), self._shards)

    @cached_property
    def _terms(self) -> TermIndex:
        if self._manifest.hybrid:
            return TermIndex.load(self.folder / self._manifest.bm25_folder)
        logger.info("Reading the texts for BM25. To store the result, rerun `index` with --hybrid.")
        return TermIndex(self._shards.read_documents())

    def ids(self) -> Iterator[str]:
        return self._shards.ids()

    def summary(self) -> dict[str, Any]:
        """Counts, the encoder's settings, and for HNSW or IVF-PQ the saved settings with their measured recall."""
        approximation = self._manifest.approximation
        search = asdict(approximation) if approximation else {"kind": "exact"}
        return self._manifest.summary() | search | {"hybrid": self._manifest.hybrid}

    def search(
        self, query: str, top_k: int = 10, *, hybrid: bool = False, bm25_weight: float | None = None
    ) -> list[Hit]:
        """The best documents for one query, best first. `hybrid` fuses the dense scores with BM25's."""
        if not query.strip():
            raise InputError("The query is empty. Give some words to search for.")
        vectors = encode_queries(self.encoder, [query])
        (ranking,) = self._rank([query], vectors, top_k, choose_bm25_weight(self.encoder, hybrid, bm25_weight))
        hits = []
        for row, score in ranking.items():
            document = self._shards.document(row)
            passage = self._shards.best_passage(row, vectors[0].cpu().numpy()) if self._manifest.split_long else None
            hits.append(Hit(document.id, score, document.title, document.text, passage))
        return hits

    def search_many(
        self,
        queries: Mapping[str, str],
        top_k: int = 10,
        *,
        hybrid: bool = False,
        bm25_weight: float | None = None,
        progress: bool = False,
    ) -> Run:
        """Query id -> document id -> score, best first. Much faster per query than `search`."""
        weight = choose_bm25_weight(self.encoder, hybrid, bm25_weight)
        vectors = encode_queries(self.encoder, queries.values(), progress)
        rankings = self._rank(queries.values(), vectors, top_k, weight, progress)
        hits = (dict(zip(ids, ranking.values(), strict=True)) for ranking, ids in self._shards.with_ids(rankings))
        return dict(zip(queries, hits, strict=True))

    def _rank(
        self, texts: Iterable[str], vectors: torch.Tensor, top_k: int, bm25_weight: float | None, progress: bool = False
    ) -> Iterator[Ranking]:
        check_top_k(top_k)
        if bm25_weight is None:
            return self._rank_densely(vectors, top_k, progress)
        dense = self._rank_densely(vectors, fusion_depth(top_k), progress)
        return fuse_all(dense, self._terms, texts, bm25_weight, top_k)

    def _rank_densely(self, queries: torch.Tensor, top_k: int, progress: bool) -> Iterator[Ranking]:
        if self.kind == "exact":
            blocks = tqdm(
                self._shards.blocks(), "Searching", len(self._shards.all), unit=" shards", disable=not progress
            )
            return rank_exactly(queries, blocks, top_k)
        rankings = self._approximate.rank(queries.cpu().numpy(), top_k, self._search_settings)
        return iter(tqdm(rankings, "Searching", len(queries), unit=" queries", disable=not progress))


def read_finished(folder: Path) -> Manifest:
    manifest = Manifest.read(folder)
    if not manifest.finished:
        raise InputError(f"The index in {folder} is unfinished. Rerun the `index` command that began it.")
    return manifest
