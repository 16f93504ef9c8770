"""Batches of queries, each followed by one positive and its hard negatives."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch

from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.losses import NO_KEY
from . import Document, TrainingExample, read_training_examples
from .relevance import Relevance, passage_key
from .sampling import BatchPlan, fingerprint_of
from .similar import SimilarOrder

Teacher = Callable[[list[str], list[str], list[str]], torch.Tensor]
"""Queries, passages and titles to one logit for each pair."""


@dataclass(frozen=True)
class Sampling:
    negatives: int = 1  # hard ones, per query and visit
    mask_false_negatives: bool = True
    similar_batches: bool = False
    first_positive: bool = False  # always take a query's first positive, and not each in turn
    repeat_negatives: bool = False  # fill up with repeats where a query has too few

    def __post_init__(self) -> None:
        if self.negatives < 0:
            raise InputError(f"negatives={self.negatives} must not be negative.")


class Scored(NamedTuple):
    passage: Document
    score: float | None


class FinetuningData:
    """Each visit to a query takes its next positive and its next negatives, from shuffles fixed by the seed.

    `sampling` are the fields of `Sampling`. Distillation asks `teacher`, or else reads the examples' scores.
    """

    def __init__(
        self, examples: Sequence[TrainingExample], model: Any, *, teacher: Teacher | None = None, **sampling: Any
    ) -> None:
        if not examples:
            raise InputError("There are no training examples.")
        self.examples, self.model, self.teacher, self.sampling = examples, model, teacher, Sampling(**sampling)
        self.size: int | None = len(examples)
        most = max(len(example.negatives) for example in examples)
        self.hard_negatives = self.sampling.negatives
        if not (most and self.sampling.repeat_negatives):
            self.hard_negatives = min(self.hard_negatives, most)
        self.distils = model.settings.loss == "distill"
        self.uses_batch = model.is_bi_encoder and model.settings.loss != "triplet"
        if not self.hard_negatives and (self.distils or not self.uses_batch):
            raise InputError("This ranker and loss need hard negatives; give rows that have some, or a --corpus.")
        for example in examples:
            if not example.positives:
                raise InputError(f"The query {example.query!r} has no positive passage.")
            has_scores = example.positive_scores and (example.negative_scores or not example.negatives)
            if self.distils and not teacher and not has_scores:
                raise InputError(f"The query {example.query!r} has no scores to distil; add them, or give --teacher.")
        self.relevance = Relevance(examples if self.sampling.mask_false_negatives else ())
        self._orders: dict[tuple[int, ...], np.ndarray] = {}

    @classmethod
    def of(cls, given: Any, model: Any) -> "FinetuningData":
        if isinstance(given, cls):
            return given
        ready = isinstance(given, Sequence) and all(isinstance(row, TrainingExample) for row in given)
        return cls(given if ready else list(read_training_examples(given)), model)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self.examples)

    def negatives(self, batch_size: int) -> int:
        return batch_size * (1 + self.hard_negatives) - 1 if self.uses_batch else self.hard_negatives

    def batches(self, plan: BatchPlan, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        alone = replace(plan, rank=0, processes=1)
        for number in numbers:
            queries, groups = self.draw(plan, number)
            # A passage on another process may hold an answer too.
            others = self.draw(alone, number)[1] if self.relevance.answers and plan.processes > 1 else groups
            yield self._collate(queries, groups, [scored.passage for group in others for scored in group])

    @cached_property
    def _similar(self) -> SimilarOrder:
        return SimilarOrder(self.model.text.pieces([example.query for example in self.examples]))

    def draw(self, plan: BatchPlan, number: int) -> tuple[list[str], list[list[Scored]]]:
        """This process's queries for one forward pass, and the passages of each, positive first."""
        if self.sampling.similar_batches:
            places, epoch = plan.places(len(self.examples), number)
            if (key := (plan.batch_size, plan.seed, epoch)) not in self._orders:
                self._orders = {key: self._similar.order(plan.batch_size, key)}
            indices = self._orders[key][places]
        else:
            indices, epoch = plan.draw(len(self.examples), number)
        return [self.examples[i].query for i in indices], [self._group(i, epoch, plan.seed) for i in indices.tolist()]

    def _group(self, index: int, epoch: int, seed: int) -> list[Scored]:
        example, rng = self.examples[index], Random(f"{seed} {index}")
        positives, pool = (rng.sample(range(len(own)), len(own)) for own in (example.positives, example.negatives))
        positive = 0 if self.sampling.first_positive else positives[epoch % len(positives)]
        first = epoch * self.hard_negatives % len(pool) if pool else 0
        usable = (
            n for n in pool[first:] + pool[:first] if not self.relevance.is_match(example.query, example.negatives[n])
        )
        chosen = islice(cycle(usable) if self.sampling.repeat_negatives else usable, self.hard_negatives)
        return [
            _scored(example.positives, example.positive_scores, positive),
            *(_scored(example.negatives, example.negative_scores, negative) for negative in chosen),
        ]

    def _collate(self, queries: list[str], groups: list[list[Scored]], whole_batch: list[Document]) -> dict[str, Any]:
        sizes, passages = list(map(len, groups)), [scored.passage for group in groups for scored in group]
        texts, titles = [passage.text for passage in passages], [passage.title for passage in passages]
        batch, sources = self.model.training_batch(queries, sizes, texts, titles)
        if self.distils:
            asked = [query for query, size in zip(queries, sizes, strict=True) for _ in range(size)]
            stored = [scored.score for group in groups for scored in group]
            scores = self.teacher(asked, texts, titles) if self.teacher else torch.tensor(stored, dtype=torch.float32)
            batch["teacher_scores"] = scores[sources]
        if self.model.is_bi_encoder:
            batch["keys"] = torch.tensor([*map(passage_key, passages), NO_KEY])[sources]
            relevant = [self._relevant_keys(query, whole_batch) for query in queries]
            relevant_keys = np.full((len(sources), max(1, *map(len, relevant))), NO_KEY)
            for row, keys in zip(np.flatnonzero(sources < 0), relevant, strict=True):
                relevant_keys[row, : len(keys)] = keys
            batch["relevant_keys"] = torch.from_numpy(relevant_keys)
        return batch

    def _relevant_keys(self, query: str, passages: list[Document]) -> list[int]:
        candidates = passages if query in self.relevance.answers else ()
        answering = (passage_key(passage) for passage in candidates if self.relevance.holds_answer(query, passage))
        return sorted(self.relevance.keys[query].union(answering))


def _scored(passages: list[Document], scores: list[float] | None, place: int) -> Scored:
    return Scored(passages[place], scores[place] if scores else None)
