"""What fine-tuning and mining start from: labelled queries, and a corpus that can be read again and again."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from ..modeling_cocondenser.errors import InputError
from . import Columns, Document, Qrels, Source, TrainingExample, open_collection, read_documents, read_training_examples
from .relevance import passage_key
from .sampling import fingerprint_of
from .sources import is_rereadable

DOCUMENTS_IN_MEMORY = 200_000
DEVELOPMENT_SPLITS = ("dev", "validation", "valid", "val")
HELD_OUT_SHARE, MOST_HELD_OUT, FEWEST_HELD_OUT = 0.1, 500, 3


class Corpus:
    """Read once to count and fingerprint it. A large one is then read from its files again, as needed."""

    def __init__(self, read: Callable[[], Iterable[Document]], rereads: bool = True) -> None:
        self._read, self.size = read, 0
        kept: list[Document] = []

        def counted() -> Iterator[Document]:
            for self.size, document in enumerate(read(), start=1):
                if self.size <= DOCUMENTS_IN_MEMORY or not rereads:
                    kept.append(document)
                yield document

        self.fingerprint = fingerprint_of(counted())
        self._kept = kept if len(kept) == self.size else None

    def __iter__(self) -> Iterator[Document]:
        return iter(self._kept or self._read())

    def find(self, ids: Collection[str]) -> dict[str, Document]:
        return {document.id: document for document in self if document.id in ids} if ids else {}


@dataclass
class Judged:
    """Queries to measure a model on. `positives` may be missing from the corpus, where rows brought their own."""

    queries: dict[str, str]
    qrels: Qrels
    positives: list[Document]
    origin: str


@dataclass
class Task:
    examples: list[TrainingExample]
    corpus: Corpus
    development: Judged | None = None

    @classmethod
    def read(
        cls,
        data: str | os.PathLike[str] | None,
        train: Source | None,
        corpus: Source | None = None,
        queries: Source | None = None,
        dev: Source | None = None,
        columns: Columns | None = None,
        split: str = "train",
    ) -> "Task":
        """A collection's split, or training rows. Without a corpus, the rows' own passages are one."""
        check_sources(data, train, corpus, queries, dev)
        if data is not None:
            collection = open_collection(data, columns)
            task = cls(collection.examples(split), Corpus(lambda: collection.documents(split)))
            if name := next((name for name in DEVELOPMENT_SPLITS if name in collection.splits and name != split), None):
                task.development = Judged(collection.queries(name), collection.qrels(name), [], f"the {name} split")
            return task

        is_file = corpus is not None and is_rereadable(corpus)
        given = None if corpus is None else Corpus(lambda: read_documents(corpus, columns), is_file)
        looked_up = corpus if is_file else given
        examples, held = (
            [] if rows is None else list(read_training_examples(rows, looked_up, queries, columns))
            for rows in (train, dev)
        )
        whole = given or _own_passages(examples + held)
        return cls(examples, whole, _judged(held, "--dev") if held else None)

    def hold_out(self) -> None:
        """Split development queries off the training ones, if there are none and enough to spare."""
        # Ordered by positive, because queries that share one are often rewordings of each other.
        keys = {example.query: passage_key(example.positives[0]) for example in reversed(self.examples)}
        count = min(int(HELD_OUT_SHARE * len(keys)), MOST_HELD_OUT)
        if self.development is None and count >= FEWEST_HELD_OUT:
            held = set(sorted(keys, key=lambda query: (keys[query], query))[:count])
            self.development = _judged([e for e in self.examples if e.query in held], "held out from training")
            self.examples = [example for example in self.examples if example.query not in held]


def check_sources(data: object, train: object, *with_train: object) -> None:
    if (data is None) == (train is None):
        raise InputError("Give either --data (a BEIR folder) or --train (training rows).")
    if data is not None and any(source is not None for source in with_train):
        raise InputError("--data has its own corpus and queries; --corpus, --queries and --dev go with --train.")


def _judged(examples: list[TrainingExample], origin: str) -> Judged:
    ids = {query: f"query {number}" for number, query in enumerate(dict.fromkeys(row.query for row in examples))}
    qrels: Qrels = {id_: {} for id_ in ids.values()}
    for example in examples:
        qrels[ids[example.query]].update({passage.id: 1 for passage in example.positives})
    positives = [passage for example in examples for passage in example.positives]
    return Judged({id_: query for query, id_ in ids.items()}, qrels, positives, origin)


def _own_passages(examples: list[TrainingExample]) -> Corpus:
    passages = {passage.id: passage for row in examples for passage in chain(row.negatives, row.positives)}
    return Corpus(passages.values)
