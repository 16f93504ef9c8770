"""Searching a corpus for many training queries, on all processes, in blocks that survive a kill."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any, Protocol

from tqdm.auto import tqdm

from ..corpora import Document, TrainingExample
from ..corpora.relevance import Relevance
from ..corpora.task import Corpus
from ..modeling_cocondenser.errors import InputError
from .bm25 import BM25
from .building import build_index
from .encoding import encode_queries
from .index import read_finished
from .manifest import replacing
from .processes import Processes
from .ranking import rank_exactly
from .shards import Shards

QUERIES_PER_BLOCK = 8192
FEWEST_BLOCKS = 8  # so that several processes share a small job; their number must not change the blocks
MOST_POSITIVES_SKIPPED = 1000


class Search(Protocol):
    """Hits are handles, from which `document` reads only those that are needed."""

    def prepare(self, work: Path) -> None: ...
    def rank(self, queries: Sequence[str], top_k: int) -> Iterable[Iterable[Any]]: ...
    def id(self, hit: Any) -> str: ...
    def document(self, hit: Any) -> Document: ...


class LexicalSearch:
    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus

    @cached_property
    def _documents(self) -> dict[str, Document]:
        return {document.id: document for document in self.corpus}

    @cached_property
    def _bm25(self) -> BM25:
        return BM25(self._documents.values())

    def prepare(self, work: Path) -> None:
        pass

    def rank(self, queries: Sequence[str], top_k: int) -> Iterable[Iterable[str]]:
        return self._bm25.search({query: query for query in queries}, top_k).values()

    def id(self, hit: str) -> str:
        return hit

    def document(self, hit: str) -> Document:
        return self._documents[hit]


class DenseSearch:
    """All processes encode the corpus into memory-mapped shards. Each then searches them on its own device."""

    def __init__(self, corpus: Corpus, encoder: Any, precision: str | None = None) -> None:
        self.corpus, self.encoder, self.precision = corpus, encoder, precision

    def prepare(self, work: Path) -> None:
        index = build_index(self.encoder, iter(self.corpus), work / "index", kind="exact", precision=self.precision)
        self._shards = Shards(index.folder, read_finished(index.folder).parts)
        self._document = lru_cache(2**14)(self._shards.document)  # the same hits come up for many queries

    def rank(self, queries: Sequence[str], top_k: int) -> Iterator[Iterable[tuple[int, str]]]:
        rankings = rank_exactly(encode_queries(self.encoder, queries), self._shards.blocks(), top_k)
        return (zip(rows, ids, strict=True) for rows, ids in self._shards.with_ids(rankings))

    def id(self, hit: tuple[int, str]) -> str:
        return hit[1]

    def document(self, hit: tuple[int, str]) -> Document:
        return self._document(hit[0])


def search_in_blocks(
    search: Search, queries: Sequence[str], top_k: int, choose: Callable[[str, Iterable[Any]], list[str]], work: Path
) -> dict[str, list[str]]:
    """The ids that `choose` takes from each distinct query's hits. Blocks already in `work` are not searched again."""
    size = min(QUERIES_PER_BLOCK, -(-len(queries) // FEWEST_BLOCKS))
    blocks = {work / f"{start}.json": queries[start : start + size] for start in range(0, len(queries), size)}
    processes = Processes(work / ".locks")
    missing = processes.on_first(lambda: [path.name for path in blocks if not path.exists()])

    def search_own() -> None:
        own = [work / name for name in missing[processes.rank :: processes.count]]
        for path in tqdm(own, "Searching for the queries", unit=" blocks", disable=processes.rank > 0, delay=1):
            with replacing(path) as unfinished:
                unfinished.write_text(json.dumps(list(map(choose, blocks[path], search.rank(blocks[path], top_k)))))

    if missing:
        search.prepare(work)
        processes.on_each(search_own)
    processes.on_first(lambda: shutil.rmtree(work / "index", ignore_errors=True))
    return {
        query: ids
        for path, block in blocks.items()
        for query, ids in zip(block, json.loads(path.read_bytes()), strict=True)
    }


def mine_negatives(
    search: Search,
    corpus: Corpus,
    examples: Sequence[TrainingExample],
    work: Path,
    *,
    depth: int,
    count: int,
    seed: int = 0,
    relevance: Relevance | None = None,
) -> list[TrainingExample]:
    """The examples with `count` negatives each, drawn from the `depth` best hits that are not judged relevant.

    Copies of a positive and passages that hold an answer are passed over. A query may end up with fewer.
    """
    if not 1 <= count <= depth:
        raise InputError(f"{count} negatives cannot be drawn from a depth of {depth}; 1 <= negatives <= depth.")
    known = relevance or Relevance(examples)

    def choose(query: str, hits: Iterable[Any]) -> list[str]:
        unjudged = list(islice((hit for hit in hits if search.id(hit) not in known.ids[query]), depth))
        Random(f"{seed} {query}").shuffle(unjudged)
        return [document.id for document in islice(_usable(map(search.document, unjudged), query, known), count)]

    queries = list(dict.fromkeys(example.query for example in examples))
    top_k = depth + min(max(len(known.ids[query]) for query in queries), MOST_POSITIVES_SKIPPED)
    chosen = search_in_blocks(search, queries, top_k, choose, work)
    documents = corpus.find({id_ for ids in chosen.values() for id_ in ids})
    return [
        replace(example, negatives=[documents[id_] for id_ in chosen[example.query]], negative_scores=None)
        for example in examples
    ]


def _usable(documents: Iterable[Document], query: str, known: Relevance) -> Iterator[Document]:
    return (found for found in documents if (found.text or found.title) and not known.is_match(query, found))
