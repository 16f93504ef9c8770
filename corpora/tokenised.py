"""A corpus tokenised once into an Arrow file, and read back through a memory map."""

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from huggingface_hub import cached_assets_path
from tqdm.auto import tqdm

from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.text import TextFormat
from . import Columns, PretrainingText, Source, read_pretraining_texts
from .sampling import content_key
from .sentences import split_sentences

FORMAT_VERSION = 1
SHORTEST_DOCUMENT = 2  # tokens: one for each of two spans
CHARACTERS_PER_CALL = 2**20
TOKENS_PER_RECORD_BATCH = 2**21


class TokenisedDocument(NamedTuple):
    ids: np.ndarray  # the title's tokens, then the text's
    sentence_ends: list[int]  # the title is a sentence
    title_length: int
    given_spans: bool  # the "sentences" are spans that the user's file already cut
    key: int


def tokenise(texts: Sequence[PretrainingText], text_format: TextFormat) -> list[TokenisedDocument]:
    parts: list[list[Any]] = [[text.title, *(text.spans or split_sentences(text.text))] for text in texts]
    for text, own in zip(texts, parts, strict=True):
        if text.title and len(own) > 1 and not text.spans:
            own[1] = " " + own[1]
    pieces = iter(text_format.pieces([part for own in parts for part in own if isinstance(part, str)]))
    vocabulary_size = text_format.backend.get_vocab_size()
    documents = []
    for text, own in zip(texts, parts, strict=True):
        sentences = [next(pieces) if isinstance(part, str) else part for part in own]
        ids = np.fromiter(chain.from_iterable(sentences), dtype=np.int64)
        if text.spans and len(ids) and not 0 <= ids.min() <= ids.max() < vocabulary_size:
            raise InputError("The corpus holds token ids outside this model's vocabulary; give the spans as text.")
        ends = list(accumulate(len(sentence) for sentence in sentences if len(sentence)))
        documents.append(_document(ids.astype(np.int32), ends, len(sentences[0]), bool(text.spans)))
    return documents


def _document(ids: np.ndarray, ends: list[int], title_length: int, given_spans: bool) -> TokenisedDocument:
    return TokenisedDocument(ids, ends, title_length, given_spans, content_key(ids.tobytes()))


def sections(document: TokenisedDocument, max_length: int) -> Iterator[TokenisedDocument]:
    """A long document as several, cut between sentences where possible. Each repeats the title."""
    ids, ends, title = document.ids, document.sentence_ends, document.title_length
    if len(ids) <= max_length:
        yield document
        return
    kept_title = min(title, max_length // 4)
    room, start = max_length - kept_title, title
    while start < len(ids):
        inside = ends[bisect_right(ends, start) : bisect_right(ends, start + room)] or [start + room]
        own_ends = [kept_title] * bool(kept_title) + [end - start + kept_title for end in inside]
        own_ids = np.concatenate([ids[:kept_title], ids[start : inside[-1]]])
        yield _document(own_ids, own_ends, kept_title, document.given_spans)
        start = inside[-1]


def digest_texts(texts: Iterable[PretrainingText]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(f"{text.title}\0{text.text}\0{text.spans}\0".encode())
    return digest.hexdigest()


class TokenisedCorpus:
    """Random access to documents. Only the pages that are read take memory, and the system can reclaim them."""

    def __init__(self, path: Path) -> None:
        import pyarrow as pa

        self.path = path
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        batches = [reader.get_batch(number) for number in range(reader.num_record_batches)]
        self._starts = [0, *accumulate(batch.num_rows for batch in batches)]
        self._columns = [
            (
                *(view.to_numpy() for name in ("ids", "sentence_ends") for view in (b[name].values, b[name].offsets)),
                *(b[name].to_numpy() for name in ("title_length", "given_spans", "key")),
            )
            for b in batches
        ]
        self.counts: dict[str, int] = json.loads(path.with_suffix(".json").read_text())
        self.fingerprint = path.stem

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenisedCorpus, (self.path,)  # a loader worker maps the file again, instead of copying it

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> TokenisedDocument:
        number = bisect_right(self._starts, index) - 1
        row = index - self._starts[number]
        ids, id_offsets, ends, end_offsets, title_lengths, given_spans, keys = self._columns[number]
        return TokenisedDocument(
            ids[id_offsets[row] : id_offsets[row + 1]],
            ends[end_offsets[row] : end_offsets[row + 1]].tolist(),
            int(title_lengths[row]),
            bool(given_spans[row]),
            int(keys[row]),
        )

    def smallest_keys(self, count: int) -> np.ndarray:
        smallest = np.empty(0, dtype=np.int64)
        for *_, keys in self._columns:
            smallest = np.union1d(smallest, keys)[:count]
        return smallest

    def with_smallest_keys(self, count: int) -> np.ndarray:
        """The indices of `count` pseudo-random distinct documents, and of all their copies."""
        smallest = self.smallest_keys(count + 2)
        limit = smallest[max(0, min(count, len(smallest) - 2))]  # two distinct documents always remain
        found = zip(self._starts, self._columns, strict=False)
        return np.concatenate([start + np.flatnonzero(keys < limit) for start, (*_, keys) in found])

    @classmethod
    def build(
        cls, source: Source, text_format: TextFormat, max_length: int, columns: Columns | None = None
    ) -> "TokenisedCorpus":
        """Tokenise `source` into the Hugging Face assets cache, or reuse what an earlier run left there."""
        texts = tqdm(read_pretraining_texts(source, columns), desc="Reading", unit=" documents", delay=2)
        recipe = f"{FORMAT_VERSION} {max_length} {digest_texts(texts)} {text_format.backend.to_str()}"
        name = hashlib.sha256(recipe.encode()).hexdigest()[:32]
        path = cached_assets_path("cocondenser", "tokenised", "corpora") / f"{name}.arrow"
        # Other processes wait here on a file, where no collective can time out.
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                total = texts.n or None
                progress = tqdm(
                    read_pretraining_texts(source, columns), desc="Tokenising", total=total, unit=" documents"
                )
                _write(iter(progress), text_format, max_length, path)
        return cls(path)


def _groups(texts: Iterator[PretrainingText]) -> Iterator[list[PretrainingText]]:
    group, characters = [], 0
    for text in texts:
        group.append(text)
        characters += 64 + len(text.text) + sum(map(len, text.spans))
        if characters >= CHARACTERS_PER_CALL:
            yield group
            group, characters = [], 0
    yield group


def _write(texts: Iterator[PretrainingText], text_format: TextFormat, max_length: int, path: Path) -> None:
    import pyarrow as pa

    types = (pa.list_(pa.int32()), pa.list_(pa.int32()), pa.int32(), pa.int8(), pa.int64())
    schema = pa.schema(zip(TokenisedDocument._fields, types, strict=True))
    counts = {"documents": 0, "skipped": 0, "tokens": 0}
    partial = path.with_suffix(".partial")
    pending: list[TokenisedDocument] = []
    written = 0

    def flush() -> None:
        columns = list(zip(*pending, strict=True))
        columns[3] = tuple(map(int, columns[3]))
        writer.write_batch(pa.record_batch([pa.array(*both) for both in zip(columns, types, strict=True)], schema))
        pending.clear()

    try:
        with pa.ipc.new_file(str(partial), schema) as writer:
            for group in _groups(texts):
                for document in tokenise(group, text_format):
                    usable = [part for part in sections(document, max_length) if len(part.ids) >= SHORTEST_DOCUMENT]
                    pending += usable
                    counts["documents"] += 1
                    counts["skipped"] += not usable
                    counts["tokens"] += len(document.ids)
                if pending and counts["tokens"] - written >= TOKENS_PER_RECORD_BATCH:
                    flush()
                    written = counts["tokens"]
            if pending:
                flush()
        if counts["documents"] == counts["skipped"]:
            raise InputError(
                f"The corpus has no document of {SHORTEST_DOCUMENT} tokens or more; check its text column."
            )
        path.with_suffix(".json").write_text(json.dumps(counts))
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
