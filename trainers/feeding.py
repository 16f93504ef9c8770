"""Batches for a trainer, made as they are needed or ahead of time by worker processes."""

import gc
import os
import signal
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..corpora.sampling import BatchPlan, TrainingData
from ..modeling_cocondenser.base import Batch

MOST_WORKERS = 4
START_METHOD = "fork" if sys.platform == "linux" else None  # any other copies the corpus and the model to each worker


def spare_workers() -> int:
    if sys.platform != "linux":
        return 0
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(MOST_WORKERS, cores - 1))


@dataclass
class NumberedBatches(IterableDataset):
    data: TrainingData
    plan: BatchPlan
    first: int = 0

    def __iter__(self) -> Iterator[Batch]:
        worker = get_worker_info()
        numbers = count(self.first + worker.id, worker.num_workers) if worker else count(self.first)
        return self.data.batches(self.plan, numbers)


class Feed:
    """Starts at the trainer's step, which is known only once a checkpoint has been read."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._running: list[Generator[Batch, None, None]] = []

    def __iter__(self) -> Iterator[Batch]:
        self._running.append(self._batches())
        return self._running[-1]

    def _batches(self) -> Generator[Batch, None, None]:
        trainer, plan = self.trainer, self.trainer.plan
        batches = NumberedBatches(trainer.data, plan, trainer.state.global_step * plan.accumulation)
        if not trainer.args.dataloader_num_workers or not trainer.data.size:  # a stream has one reader
            yield from batches
            return
        for arrays in DataLoader(
            batches,
            batch_size=None,
            num_workers=trainer.args.dataloader_num_workers,
            prefetch_factor=trainer.args.dataloader_prefetch_factor,
            collate_fn=_as_arrays,  # type: ignore[arg-type]
            worker_init_fn=_start_worker,
            multiprocessing_context=START_METHOD,
        ):
            yield {name: torch.from_numpy(array) for name, array in arrays.items()}

    def close(self) -> None:
        """End the workers."""
        while self._running:
            self._running.pop().close()


def _as_arrays(batch: Batch) -> dict[str, np.ndarray]:
    """Tensors would travel through shared memory, of which a container often has only 64 MB."""
    return {name: tensor.numpy() for name, tensor in batch.items()}


def _start_worker(worker: int) -> None:
    gc.freeze()  # inherited garbage may hold CUDA tensors, which a forked process cannot free
    # A scheduler signals every process of a job, and a worker's death would end the run before it is saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
