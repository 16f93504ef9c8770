"""Pre-training batches from a corpus or a stream, with a few documents held out for the probe."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from random import Random
from typing import Any, NamedTuple

import numpy as np

from ..modeling_cocondenser.errors import InputError
from . import Columns, PretrainingText, Source, read_pretraining_texts
from .masking import UNSPACED
from .samplers import SAMPLERS, Sampler
from .sampling import BatchPlan, mix
from .spans import query_and_context
from .tokenised import SHORTEST_DOCUMENT, TokenisedCorpus, TokenisedDocument, digest_texts, tokenise

DOCUMENT_LENGTH = 8192
MOST_HELD_OUT = 128
FEWEST_HELD_OUT = 4
PROBE_CANDIDATES = 256
SHUFFLE_WINDOW = 8192  # documents of a stream
_TWO_WORDS = re.compile(rf"\w\W+\w|[{UNSPACED}]{{2}}")


class Probe(NamedTuple):
    queries: list[np.ndarray]
    passages: list[np.ndarray]  # the queries' own, in order, and then distractors


def held_out_count(documents: int) -> int:
    return 0 if documents < 5 * FEWEST_HELD_OUT else min(MOST_HELD_OUT, max(FEWEST_HELD_OUT, documents // 40))


@dataclass
class PretrainingData:
    """Documents and the sampler that turns them into batches. Make one with `PretrainingData.build`."""

    sampler: Sampler
    documents: Any
    left_out: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=np.int64))  # sorted indices
    held_out: "PretrainingData | None" = None
    distractors: Sequence[TokenisedDocument] = ()
    fingerprint: str = ""
    counts: dict[str, int] = field(default_factory=dict)

    hard_negatives = 0

    def __post_init__(self) -> None:
        self.size: int | None = len(self.documents) - len(self.left_out)

    @classmethod
    def of(cls, given: Any, model: Any) -> "PretrainingData":
        return given if isinstance(given, cls) else cls.build(given, model)

    @staticmethod
    def build(
        corpus: Source,
        model: Any,
        sampler: Sampler | None = None,
        *,
        columns: Columns | None = None,
        streaming: bool = False,
        document_length: int = DOCUMENT_LENGTH,
        hold_out: bool = True,
    ) -> "PretrainingData":
        """`sampler` defaults to the model's own objective. An iterator can be read only once, so it is streamed."""
        sampler = (sampler or _default_sampler(model)).bind(model)
        if streaming or is_stream(corpus):
            return StreamedData.open(read_pretraining_texts(corpus, columns), sampler, hold_out)
        if document_length < 8:
            raise InputError(f"document_length={document_length} must be at least 8.")
        documents = TokenisedCorpus.build(corpus, model.text, document_length, columns)
        if sampler.in_batch_negatives and len(documents.smallest_keys(2)) < 2:
            raise InputError(
                "The corpus has one distinct document, so there is nothing to contrast it with; "
                "add documents, or cut it into several with --document-length."
            )
        left_out = documents.with_smallest_keys(held_out_count(len(documents)) if hold_out else 0)
        spread = np.unique(np.linspace(0, len(documents) - 1, PROBE_CANDIDATES, dtype=np.int64))
        held_out = _held_out(
            sampler, (documents[i] for i in left_out.tolist()), [documents[i] for i in spread.tolist()]
        )
        counts = documents.counts | {"held_out": len(left_out)}
        return PretrainingData(sampler, documents, left_out, held_out, (), documents.fingerprint, counts)

    def negatives(self, batch_size: int) -> int:
        return self.sampler.in_batch_negatives * (batch_size - 1)

    def batches(self, plan: BatchPlan, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        kept_before = self.left_out - np.arange(len(self.left_out))
        for number in numbers:
            drawn, epoch = plan.draw(len(self.documents) - len(self.left_out), number)
            indices = drawn + np.searchsorted(kept_before, drawn, side="right")
            yield self.sampler.collate([self.documents[i] for i in indices.tolist()], mix(indices, plan.seed, epoch))

    def probe(self) -> Probe:
        """The same task for every objective: one sentence of a document, and 128 tokens from the rest of it."""
        sampler, room = self.sampler, min(126, self.sampler.room)
        pairs = [query_and_context(doc, room, Random(doc.key)) for doc in chain(self.documents, self.distractors)]
        queries = [sampler.wrap(query, "query") for query, _ in pairs[: len(self.documents)]]
        return Probe(queries, [sampler.wrap(passage, "passage") for _, passage in pairs])


def is_stream(corpus: Any) -> bool:
    return isinstance(corpus, Iterator) or any(kind.__name__ == "IterableDataset" for kind in type(corpus).__mro__)


def _default_sampler(model: Any) -> Sampler:
    for kind in type(model).__mro__:
        for sampler in SAMPLERS.values():
            if sampler.model_class == kind.__name__:
                return sampler(max_length=min(sampler.max_length, model.position_limit))
    raise InputError(f"{type(model).__name__} has no pre-training objective; pass a sampler.")


def _held_out(
    sampler: Sampler, held: Iterable[TokenisedDocument], others: Sequence[TokenisedDocument]
) -> PretrainingData | None:
    distinct = {document.key: document for document in held}
    distractors = list({document.key: document for document in others if document.key not in distinct}.values())
    if not distinct:
        return None
    return PretrainingData(
        sampler, list(distinct.values()), distractors=distractors[: PROBE_CANDIDATES - len(distinct)]
    )


@dataclass
class StreamedData(PretrainingData):
    """One pass over a stream, shuffled in windows. Every process reads it all and tokenises only its share."""

    held_texts: frozenset[PretrainingText] = frozenset()

    def __post_init__(self) -> None:
        self.size = None

    @classmethod
    def open(cls, texts: Iterator[PretrainingText], sampler: Sampler, hold_out: bool) -> "StreamedData":
        counts = {"documents": 0, "skipped": 0}

        def is_usable(text: PretrainingText) -> bool:
            usable = any(text.spans) or bool(_TWO_WORDS.search(f"{text.title} {text.text}"))
            counts["documents"] += 1
            counts["skipped"] += not usable
            return usable

        usable = filter(is_usable, texts)
        head = list(islice(usable, SHUFFLE_WINDOW))
        if not head:
            raise InputError("The stream has no document of two words or more; check its text column.")
        candidates = list(dict.fromkeys(Random(0).sample(head, min(len(head), PROBE_CANDIDATES))))
        counts["held_out"] = held = min(held_out_count(len(head)), len(candidates) // 2) if hold_out else 0
        documents = _tokenised(candidates, sampler)
        return cls(
            sampler,
            chain(head, usable),
            held_out=_held_out(sampler, documents[:held], documents[held:]),
            fingerprint=digest_texts(head)[:32],
            counts=counts,
            held_texts=frozenset(candidates[:held]),
        )

    def batches(self, plan: BatchPlan, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        texts, read_steps = self._shuffled(plan.seed), 0
        update: list[PretrainingText] = []
        for number in numbers:
            step, part = divmod(number, plan.accumulation)
            while read_steps <= step:  # a resumed run reads past what it has trained on
                update, read_steps = list(islice(texts, plan.batch_size)), read_steps + 1
                if len(update) < plan.batch_size:
                    return
            own = plan.share(np.arange(plan.batch_size), part)
            yield self.sampler.collate(_tokenised([update[i] for i in own], self.sampler), mix(own, plan.seed, step))

    def _shuffled(self, seed: int) -> Iterator[PretrainingText]:
        for number in count():
            if not (texts := list(islice(self.documents, SHUFFLE_WINDOW))):
                return
            Random(f"{seed} {number}").shuffle(texts)
            yield from (text for text in texts if text not in self.held_texts)


def _tokenised(texts: Sequence[PretrainingText], sampler: Sampler) -> list[TokenisedDocument]:
    """A process cannot drop one of its share, so the rare text that gives under two tokens is filled up."""
    filled: dict[str, Any] = {"sentence_ends": [SHORTEST_DOCUMENT], "title_length": 0, "given_spans": False}
    return [
        doc if len(doc.ids) >= SHORTEST_DOCUMENT else doc._replace(ids=np.resize(doc.ids, SHORTEST_DOCUMENT), **filled)
        for doc in tokenise(texts, sampler.text)
    ]
