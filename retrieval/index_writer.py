"""Writing an index folder so that a kill at any moment loses at most the shards being encoded.

The texts are copied first, which finds bad rows before any encoding. Each shard's vectors then appear
whole or not at all, and the manifest names a part only as searchable once all of them are there.
"""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from ..corpora import Document
from ..modeling_cocondenser.errors import InputError
from .approximate import ApproximateIndex, check_search_settings, recall_queries
from .bm25 import TermIndex
from .encoding import EncodeTokens, encode_queries, encode_shard, report_truncation
from .manifest import ENCODER, MANIFEST, PARTS, UNFINISHED, Approximation, EncoderRecord, Manifest, Part
from .precision import check_precision, lowered, precision_of, texts_of, with_precision
from .processes import Processes
from .shards import Shard, Shards, count_encoded, scan, shards_of

if TYPE_CHECKING:
    from ..modeling_cocondenser import DenseRetriever

logger = logging.getLogger(__name__)

LOCKS = ".index-locks"


@contextmanager
def writing_to(folder: Path) -> Iterator[Processes]:
    """Be the only job that writes to `folder`, which must be new, empty or an index."""
    processes = Processes(folder / LOCKS)
    lock = FileLock(folder / LOCKS / "writer", blocking=False)
    is_new = not folder.exists()

    def claim() -> None:
        _refuse_other_work(folder)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"Another job is writing to {folder}. Wait for it, or choose another --output.") from None
        for leftover in folder.rglob(f"*{UNFINISHED}"):
            leftover.unlink()

    processes.on_first_briefly(claim)
    try:
        yield processes
    finally:
        if lock.is_locked and not (folder / MANIFEST).exists():
            for name in (PARTS, ENCODER, LOCKS):
                shutil.rmtree(folder / name, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    folder.rmdir()
        lock.release()


def _refuse_other_work(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file. Give a new or empty folder as --output.")
    if (folder / MANIFEST).exists():
        Manifest.read(folder)
        return
    names = {path.name for path in folder.glob("*")}
    if LOCKS in names:  # a run that was killed before it wrote its manifest
        names = {name for name in names - {LOCKS, PARTS, ENCODER} if not name.endswith(UNFINISHED)}
    if names:
        raise InputError(f"{folder} holds other files, such as {min(names)}. Give a new or empty folder as --output.")


class IndexWriter:
    """The steps of a build. Every process calls `complete`, with `begin` or `extend` as its plan."""

    def __init__(
        self,
        folder: Path,
        encoder: DenseRetriever,
        processes: Processes,
        progress: bool,
        precision: str | None = None,
        encode_tokens: EncodeTokens | None = None,
    ) -> None:
        check_precision(precision)
        self._precision, self._encode_tokens = precision, encode_tokens
        self._checked = encoder  # at the new part's precision, on the process that chose it
        self._folder, self._encoder, self._processes = folder, encoder, processes
        self._progress = progress and processes.rank == 0

    def complete(
        self,
        plan: Callable[[IndexWriter], Manifest],
        kind: str | None,
        search_settings: Mapping[str, int],
        hybrid: bool = False,
    ) -> Manifest:
        manifest = self._processes.on_first(lambda: plan(self))
        if not manifest.finished:
            self._processes.on_each(lambda: self._encode(manifest))
        return self._processes.on_first(lambda: self._finish(manifest, kind, search_settings, hybrid))

    def begin(self, documents: Iterable[Document], split_long: bool) -> Manifest:
        """Start an index, or check that the one in the folder was started from the same input."""
        record = EncoderRecord.of(self._encoder)
        if not (self._folder / MANIFEST).exists():
            manifest = Manifest(record, split_long, [self._copy_texts(documents)])
            shutil.rmtree(self._folder / ENCODER, ignore_errors=True)
            self._encoder.save_pretrained(self._folder / ENCODER)
            manifest.write(self._folder)
            return manifest
        manifest = Manifest.read(self._folder)
        refuse_changes = partial(manifest.refuse_changes, self._folder, record, split_long, self._precision)
        refuse_changes(None)  # before the corpus, which is slow to read
        refuse_changes(scan(self._reading(documents)))
        if record != manifest.encoder:
            logger.info(f"The index keeps its copy of {manifest.encoder.name}. `search --model` uses another.")
        return manifest

    def extend(self, documents: Iterable[Document]) -> Manifest:
        """The index as it will be with the new documents. On disk it stays searchable as it was meanwhile."""
        manifest = Manifest.read(self._folder)
        part = self._copy_texts(_not_yet_in(Shards(self._folder, manifest.parts), documents))
        return replace(manifest, parts=[*manifest.parts, part], finished=False) if part.documents else manifest

    def _encode(self, manifest: Manifest) -> None:
        """Encode this process's share of the last part's shards, leaving those that an earlier run finished."""
        part, rank, count = manifest.parts[-1], self._processes.rank, self._processes.count
        encoder = lowered(self._checked, part.precision)
        description = "Encoding" if count == 1 else f"Encoding (the share of one of {count} processes)"
        with tqdm(
            desc=description, total=sum(part.documents[rank::count]), unit=" documents", disable=not self._progress
        ) as bar:
            for number, shard in enumerate(shards_of(self._folder, part)):
                if number % count != rank:
                    continue
                if shard.vectors_path.exists():
                    bar.total -= part.documents[number]
                else:
                    encoded = encode_shard(encoder, shard.documents(), manifest.split_long, bar, self._encode_tokens)
                    shard.write_vectors(encoded, keep_passages=manifest.split_long)

    def _finish(
        self, manifest: Manifest, kind: str | None, search_settings: Mapping[str, int], hybrid: bool
    ) -> Manifest:
        """Bring HNSW, IVF-PQ and BM25 up to date and commit. `kind` None keeps the kind that the index has."""
        before = Manifest.read(self._folder)
        kind, hybrid = kind or before.kind, hybrid or before.hybrid
        check_search_settings(kind, search_settings)
        saved_settings = before.approximation.search_settings if before.approximation else {}
        if (
            manifest.finished
            and (kind, hybrid) == (before.kind, before.hybrid)
            and search_settings in ({}, saved_settings)
        ):
            logger.info(f"{self._folder} already holds these documents; nothing to do.")
            return manifest
        parts = [*manifest.parts[:-1], count_encoded(self._folder, manifest.parts[-1])]
        manifest = replace(manifest, parts=parts, finished=True, approximation=None, hybrid=hybrid)
        if kind != "exact":
            manifest.approximation = self._approximate(manifest, before, kind, search_settings)
        if hybrid and not (before.hybrid and before.bm25_folder == manifest.bm25_folder):
            documents = Shards(self._folder, parts).read_documents()
            bar = tqdm(documents, "Indexing for BM25", unit=" documents", disable=not self._progress)
            TermIndex(bar).save(self._folder / manifest.bm25_folder)
        manifest.write(self._folder)
        if before.hybrid and before.bm25_folder != manifest.bm25_folder:
            shutil.rmtree(self._folder / before.bm25_folder, ignore_errors=True)
        if before.approximation and before.faiss_file(before.kind) != manifest.faiss_file(kind):
            (self._folder / before.faiss_file(before.kind)).unlink(missing_ok=True)
        report_truncation(
            manifest.truncated_share, manifest.encoder.settings["passage_max_length"], manifest.split_long
        )
        return manifest

    def _approximate(
        self, manifest: Manifest, before: Manifest, kind: str, search_settings: Mapping[str, int]
    ) -> Approximation:
        shards = Shards(self._folder, manifest.parts)
        if before.approximation and kind == before.kind:
            index = ApproximateIndex.read(kind, self._folder / before.faiss_file(kind), shards, writable=True)
            if not search_settings and not before.approximation.tuned:
                search_settings = before.approximation.search_settings
        else:
            index = ApproximateIndex.create(kind, shards)
        index.add_missing(self._progress)
        index.write(self._folder / manifest.faiss_file(kind))
        return index.tune(encode_queries(self._encoder, recall_queries(shards)), search_settings)

    def _copy_texts(self, documents: Iterable[Document]) -> Part:
        incoming = self._folder / PARTS / "incoming"
        incoming.mkdir(parents=True, exist_ok=True)
        try:
            for leftover in incoming.iterdir():
                leftover.unlink()
            part = scan(self._reading(documents), copy_to=incoming)
            if part.documents and not self._encode_tokens:
                self._checked = with_precision(self._encoder, self._precision, texts_of(Shard(incoming, 0).documents()))
                part.precision = precision_of(self._checked)
            # A part is named by its contents, so a folder of that name holds an earlier attempt to carry on with.
            if part.documents and not incoming.with_name(part.name).exists():
                incoming.rename(incoming.with_name(part.name))
            return part
        finally:
            shutil.rmtree(incoming, ignore_errors=True)

    def _reading(self, documents: Iterable[Document]) -> Iterable[Document]:
        return tqdm(documents, "Reading", unit=" documents", disable=not self._progress)


def _not_yet_in(shards: Shards, documents: Iterable[Document]) -> Iterator[Document]:
    rows = {document_id: row for row, document_id in enumerate(shards.ids())}
    for document in documents:
        if document.id not in rows:
            yield document
        elif shards.document(rows[document.id]) != document:
            raise InputError(
                f"The index already holds id {document.id!r} with another title or text, so nothing was added.\n"
                "Give new documents ids of their own (rows without ids are numbered from 0), or build a new index."
            )
