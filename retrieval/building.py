"""Building an index and adding to it. Under a launcher, every process calls these and encodes a share."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..corpora import Columns, Source, read_documents
from .approximate import check_search_settings
from .encoding import EncodeTokens, Model, is_adapted, load_encoder
from .index import Index
from .index_writer import IndexWriter, writing_to
from .manifest import MANIFEST, Manifest

if TYPE_CHECKING:
    from ..modeling_cocondenser import DenseRetriever

logger = logging.getLogger(__name__)

SUGGESTED_FROM_PASSAGES = {"ivfpq": 5_000_000, "hnsw": 500_000}


def build_index(
    model: Model,
    corpus: Source,
    output: str | os.PathLike[str],
    *,
    columns: Columns | None = None,
    split_long: bool = False,
    kind: str | None = None,
    search_settings: Mapping[str, int] | None = None,
    hybrid: bool = False,
    precision: str | None = None,
    encode_tokens: EncodeTokens | None = None,
    progress: bool = True,
) -> Index:
    """Encode a corpus into the folder `output`, carrying on where an interrupted call stopped.

    `kind` is "exact" (the default for a new index), "hnsw" or "ivfpq". Changing it later re-encodes nothing.
    `search_settings` fixes `ef_search` or `nprobe`; otherwise they are chosen by measured recall.
    `hybrid` stores BM25's scores too, which hybrid search otherwise works out each time the index is opened.
    `precision` is that of the passages' encoding; see `with_precision`.
    """
    folder = Path(output).absolute()
    check_search_settings(kind or _kind_in(folder), search_settings or {})
    documents = read_documents(corpus, columns)
    encoder = load_encoder(model)
    plan = partial(IndexWriter.begin, documents=documents, split_long=split_long)
    return _write(folder, encoder, plan, kind, search_settings, hybrid, progress, precision, encode_tokens)


def add_documents(
    folder: str | os.PathLike[str],
    corpus: Source,
    *,
    model: Model | None = None,
    columns: Columns | None = None,
    kind: str | None = None,
    search_settings: Mapping[str, int] | None = None,
    hybrid: bool = False,
    precision: str | None = None,
    progress: bool = True,
) -> Index:
    """Add the documents that the index lacks. One that it holds is skipped, or refused if its text differs."""
    index = Index.open(folder, model)
    check_search_settings(kind or index.kind, search_settings or {})
    documents = read_documents(corpus, columns)
    if is_adapted(index.encoder):
        logger.info("The model favours the documents that it was adapted on. After adding many, run `adapt` again.")
    plan = partial(IndexWriter.extend, documents=documents)
    return _write(index.folder, index.encoder, plan, kind, search_settings, hybrid, progress, precision)


def _kind_in(folder: Path) -> str:
    return Manifest.read(folder).kind if (folder / MANIFEST).exists() else "exact"


def _write(
    folder: Path,
    encoder: DenseRetriever,
    plan: Callable[[IndexWriter], Manifest],
    kind: str | None,
    search_settings: Mapping[str, int] | None,
    hybrid: bool,
    progress: bool,
    precision: str | None,
    encode_tokens: EncodeTokens | None = None,
) -> Index:
    with writing_to(folder) as processes:
        writer = IndexWriter(folder, encoder, processes, progress, precision, encode_tokens)
        manifest = writer.complete(plan, kind, search_settings or {}, hybrid)
    passages = manifest.summary()["passages"]
    suggested = next((name for name, size in SUGGESTED_FROM_PASSAGES.items() if passages >= size), None)
    if suggested and manifest.kind == "exact" and kind is None and processes.rank == 0:
        logger.info(
            f"Exact search reads all {passages:,} vectors for each query. For quicker single queries, "
            f"rerun with --kind {suggested}; nothing is encoded again."
        )
    # The index loads its own copy of the encoder, since the caller's may go on being trained.
    return Index(folder, manifest)
