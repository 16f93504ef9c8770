"""An index's texts and vectors on disk: two Arrow files per shard, memory-mapped when first needed."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..corpora import Document
from ..modeling_cocondenser.errors import InputError
from .encoding import EncodedShard, into_shards
from .manifest import PARTS, Part, replacing
from .ranking import Block, Ranking

RANKINGS_AT_ONCE = 1024


class Shard:
    """One row per document in each file. A row of vectors holds one vector for each of the document's passages."""

    def __init__(self, part_folder: Path, number: int) -> None:
        self.texts_path = part_folder / f"{number:06}.texts.arrow"
        self.vectors_path = part_folder / f"{number:06}.vectors.arrow"

    def write_texts(self, documents: Sequence[Document]) -> None:
        columns = [pa.array(column, pa.large_string()) for column in zip(*documents, strict=True)]
        _write(pa.record_batch(columns, names=Document._fields), self.texts_path)

    def write_vectors(self, encoded: EncodedShard, keep_passages: bool) -> None:
        vectors, offsets = encoded.block.vectors, encoded.block.offsets
        rows = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        columns = {"vectors": pa.ListArray.from_arrays(offsets, rows)}
        if keep_passages:
            columns["passages"] = pa.ListArray.from_arrays(offsets, pa.array(encoded.passages, pa.large_string()))
        counts = {"total_tokens": str(encoded.total_tokens), "cut_tokens": str(encoded.cut_tokens)}
        _write(pa.record_batch(columns, metadata=counts), self.vectors_path)

    @cached_property
    def texts(self) -> pa.RecordBatch:
        return _map(self.texts_path)

    @cached_property
    def ids(self) -> pa.Array:
        return self.texts["id"]

    @cached_property
    def encoded(self) -> pa.RecordBatch:
        return _map(self.vectors_path)

    @cached_property
    def block(self) -> Block:
        column = self.encoded["vectors"]
        return Block(column.values.values.to_numpy().reshape(len(column.values), -1), column.offsets.to_numpy())

    def documents(self) -> list[Document]:
        return list(map(Document, *self.texts.to_pydict().values()))


class Shards:
    """All shards of an index. A document's row, like a passage's, counts through them in order."""

    def __init__(self, folder: Path, parts: Sequence[Part]) -> None:
        self.all = [shard for part in parts for shard in shards_of(folder, part)]
        self._document_starts = [0, *accumulate(count for part in parts for count in part.documents)]
        self._passage_starts = [0, *accumulate(count for part in parts for count in part.passages)]
        self.documents, self.passages = self._document_starts[-1], self._passage_starts[-1]
        self.is_split = self.passages != self.documents  # some document has several passages

    def blocks(self) -> Iterator[Block]:
        return (shard.block for shard in self.all)

    def ids(self) -> Iterator[str]:
        for shard in self.all:
            yield from shard.ids.to_pylist()

    def read_documents(self) -> Iterator[Document]:
        for shard in self.all:
            yield from shard.documents()

    def with_ids(self, rankings: Iterator[Ranking]) -> Iterator[tuple[Ranking, list[str]]]:
        """Each ranking with its documents' ids, which are read for many rankings at once."""
        while some := list(islice(rankings, RANKINGS_AT_ONCE)):
            rows, numbers = np.unique(np.fromiter(chain.from_iterable(some), np.int64), return_inverse=True)
            parts = [shard.ids.take(places) for shard, _, places in self._spread(self._document_starts, rows)]
            ids = iter(pa.chunked_array(parts, pa.large_string()).to_numpy()[numbers].tolist())
            yield from ((ranking, list(islice(ids, len(ranking)))) for ranking in some)

    def _spread(self, starts: list[int], rising_rows: np.ndarray) -> Iterator[tuple[Shard, slice, np.ndarray]]:
        """Each shard that holds some of the rows, which of them it holds, and their places in it."""
        cuts = rising_rows.searchsorted(starts)
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            own = slice(cuts[number], cuts[number + 1])
            yield self.all[number], own, rising_rows[own] - starts[number]

    def document(self, row: int) -> Document:
        number, place = _locate(self._document_starts, row)
        return Document(*(column[place].as_py() for column in self.all[number].texts.columns))

    def best_passage(self, row: int, query: np.ndarray) -> str:
        number, place = _locate(self._document_starts, row)
        shard = self.all[number]
        start, end = shard.block.offsets[place : place + 2]
        return shard.encoded["passages"][place][int(np.argmax(shard.block.vectors[start:end] @ query))].as_py()

    def vectors(self, passage_rows: np.ndarray) -> np.ndarray:
        """The rows must rise."""
        parts = self._spread(self._passage_starts, passage_rows)
        return np.concatenate([shard.block.vectors[places] for shard, _, places in parts])

    def scores(self, queries: np.ndarray, passage_rows: np.ndarray) -> np.ndarray:
        """Each query's inner products with its own (queries, count) passages. A row of -1 scores -inf."""
        import faiss

        scores = np.full(passage_rows.shape, -np.inf, np.float32)
        order = np.argsort(passage_rows, axis=None)
        for shard, own, places in self._spread(self._passage_starts, passage_rows.ravel()[order]):
            owners, found = order[own] // passage_rows.shape[1], np.empty(len(places), np.float32)
            # In place: gathering the vectors would take longer than the search that proposed them.
            sides = map(faiss.swig_ptr, (queries, owners, shard.block.vectors, places, found))
            faiss.pairwise_indexed_inner_product(queries.shape[1], len(places), *sides)  # type: ignore[attr-defined]
            scores.flat[order[own]] = found
        return scores

    def owners(self, passage_rows: np.ndarray) -> np.ndarray:
        """The rows of the documents that the passages were cut from."""
        if not self.is_split:
            return passage_rows
        return self._first_passages.searchsorted(passage_rows, "right") - 1

    @cached_property
    def _first_passages(self) -> np.ndarray:
        starts = zip(self._passage_starts, self.blocks(), strict=False)
        return np.concatenate([block.offsets[:-1].astype(np.int64) + start for start, block in starts])


def shards_of(folder: Path, part: Part) -> Iterator[Shard]:
    part_folder = folder / PARTS / part.name
    return (Shard(part_folder, number) for number in range(len(part.documents)))


def scan(documents: Iterable[Document], copy_to: Path | None = None) -> Part:
    """Count and fingerprint the documents, and if asked write their shards' texts to a folder."""
    digests = {name: hashlib.sha256() for name in Document._fields}
    counts = []
    for number, shard in enumerate(into_shards(documents)):
        counts.append(len(shard))
        for digest, column in zip(digests.values(), zip(*shard, strict=True), strict=True):
            digest.update("".join(f"{len(value)}:{value}" for value in column).encode())
        if copy_to:
            Shard(copy_to, number).write_texts(shard)
    return Part({name: digest.hexdigest() for name, digest in digests.items()}, counts)


def count_encoded(folder: Path, part: Part) -> Part:
    """The part with the passage and token counts that encoding left in its shards."""
    counted = Part(part.digests, part.documents, precision=part.precision)
    for shard in shards_of(folder, part):
        counted.passages.append(len(shard.block.vectors))
        counted.total_tokens += int(shard.encoded.schema.metadata[b"total_tokens"])
        counted.cut_tokens += int(shard.encoded.schema.metadata[b"cut_tokens"])
    return counted


def _locate(starts: list[int], row: int) -> tuple[int, int]:
    number = bisect_right(starts, row) - 1
    return number, row - starts[number]


def _write(batch: pa.RecordBatch, path: Path) -> None:
    with replacing(path) as unfinished, pa.ipc.new_file(str(unfinished), batch.schema) as writer:
        writer.write_batch(batch)


def _map(path: Path) -> pa.RecordBatch:
    # The mapping outlives the file handle, so thousands of shards use no descriptors.
    try:
        with pa.memory_map(str(path)) as file:
            return pa.ipc.open_file(file).get_batch(0)
    except (FileNotFoundError, pa.ArrowInvalid):
        raise InputError(f"{path} is missing or damaged. Copy the index again, or build it in a new folder.") from None
