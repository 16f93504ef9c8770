"""Randomness as a pure function of seed, epoch and example, and the division of examples into batches.

Nothing here has state, so a run resumes exactly and sees the same batches on any number of processes.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..modeling_cocondenser.errors import InputError


def mix(values: Any, *salts: Any) -> np.ndarray:
    """Well-spread 64-bit numbers (the SplitMix64 finaliser), one for each value."""
    state = np.atleast_1d(values).astype(np.uint64)
    for salt in salts:
        state = state + (np.atleast_1d(salt).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def content_key(content: bytes) -> int:
    """A non-negative number that is equal for equal content."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big") >> 1


def fingerprint_of(records: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(repr(record).encode())
    return digest.hexdigest()[:32]


def shuffled(places: np.ndarray, size: int, seed: int, epoch: int) -> np.ndarray:
    """What stands at `places` in a random order of range(size), without building that order (a Feistel network)."""
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    round_keys = mix(np.arange(6), seed, epoch)
    result, pending = places.astype(np.uint64), np.arange(len(places))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & low_bits
        for key in round_keys:
            left, right = right, left ^ (mix(right, key) & low_bits)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)


@dataclass(frozen=True)
class BatchPlan:
    """How each update's `batch_size` examples are shared among accumulation steps and processes."""

    batch_size: int
    seed: int = 0
    accumulation: int = 1
    rank: int = 0
    processes: int = 1

    def check(self, size: int | None, needs_neighbours: bool) -> None:
        """Refuse a division that leaves a process without examples, or an example without negatives."""
        batch_size = min(self.batch_size, size or self.batch_size)
        if needs_neighbours and batch_size < 2 * self.accumulation:
            raise InputError(
                f"{batch_size} examples per update in {self.accumulation} accumulation step(s) leave no negatives. "
                "Accumulation adds none: raise --batch-size instead, which the gradient cache fits into memory."
            )
        if batch_size < self.processes * self.accumulation:
            raise InputError(
                f"{batch_size} examples per update cannot be shared among {self.processes} process(es) and "
                f"{self.accumulation} accumulation step(s); use fewer of those, or a larger --batch-size or data set."
            )

    def steps_per_epoch(self, size: int) -> int:
        """A remainder of under half a batch joins the last full one. No example is dropped or repeated."""
        full, remainder = divmod(size, self.batch_size)
        return max(1, full + (remainder >= max(self.batch_size / 2, max(self.processes, 2) * self.accumulation)))

    def share(self, examples: np.ndarray, part: int) -> np.ndarray:
        return np.array_split(np.array_split(examples, self.accumulation)[part], self.processes)[self.rank]

    def places(self, size: int, number: int) -> tuple[np.ndarray, int]:
        """This process's places in the epoch's order for forward pass `number`, and that epoch."""
        step, part = divmod(number, self.accumulation)
        steps = self.steps_per_epoch(size)
        epoch, step = divmod(step, steps)
        places = np.arange(step * self.batch_size, size if step == steps - 1 else (step + 1) * self.batch_size)
        return self.share(places, part), epoch

    def draw(self, size: int, number: int) -> tuple[np.ndarray, int]:
        """This process's examples for forward pass `number`, in a random order, and the epoch they belong to."""
        places, epoch = self.places(size, number)
        return shuffled(places, size, self.seed, epoch), epoch


class TrainingData(Protocol):
    """What a trainer needs of its data."""

    size: int | None  # None for a stream
    hard_negatives: int  # per example, besides the other examples of its batch

    @property
    def fingerprint(self) -> str: ...

    def batches(self, plan: BatchPlan, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        """This process's share of each numbered forward pass. The numbers rise."""
        ...

    def negatives(self, batch_size: int) -> int:
        """The most negatives that an example has in a batch of this size."""
        ...
