"""Timing ours against a peer's settings, each in a process of its own so that its peak memory is its own."""

import logging
import multiprocessing
import os
import resource
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch
from job import Job, Turns
from products import ProductCounter, clock, product_rate

Contender = Callable[[Job, Turns], None]

MOST_TURNS = 15
ENOUGH_SECONDS = 4.0  # after which a row takes no more than its fewest turns
REPORTED: dict[str, float] = {}  # figures that a contender adds to its own, or that replace them

# Forked from a process that has done the slow imports, and no computation.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["race", "ours", "authors", "sentence_transformers"])


class OutOfMemory(Exception):
    pass


@dataclass
class Runner:
    """A contender that waits for its turn."""

    contender: Contender
    job: Job
    counts_products: bool = False
    seconds: list[float] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)

    def __enter__(self) -> "Runner":
        self.pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=_serve, args=(self.contender, self.job, self.counts_products, theirs))
        self.process.start()
        theirs.close()
        self._receive()  # the warm-up
        return self

    def turn(self) -> None:
        self.pipe.send(None)
        self.seconds.append(self._receive())

    def _receive(self) -> float:
        if isinstance(reply := self.pipe.recv(), Exception):
            self.__exit__()
            raise reply
        self.figures |= reply
        return reply["seconds"]

    def __exit__(self, *error: Any) -> None:
        self.pipe.close()
        self.process.join()


def _serve(contender: Contender, job: Job, counts_products: bool, pipe: Any) -> None:
    def turns() -> Iterator[bool]:
        with ProductCounter() if counts_products else nullcontext() as counter:
            yield True
        figures = {"seconds": 0.0, "products": counter.total if counter else 0}
        while True:
            pipe.send(figures | {"peak_bytes": _peak_bytes()} | REPORTED)
            pipe.recv()
            started = clock()
            yield False
            figures["seconds"] = clock() - started

    logging.disable(logging.WARNING)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    try:
        contender(job, turns())
    except EOFError:  # the row is over
        pass
    except torch.OutOfMemoryError:
        pipe.send(OutOfMemory())
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


def _peak_bytes() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measured_rate(device: str, precision: str) -> float:
    """In another process, so that this one holds none of a GPU's memory."""
    with CONTEXT.Pool(1) as pool:
        return pool.apply(product_rate, (device, precision))


def race(ours: Runner, settings: Mapping[str, Contender], job: Job, fewest_turns: int) -> dict[str, Any]:
    """Each setting has one turn. The quickest then alternates with ours, and each is given its median time."""
    heats: dict[str, float | None] = {}
    best: Runner | None = None
    with ExitStack() as running:
        for name, contender in settings.items():
            try:
                runner = running.enter_context(Runner(contender, job))
                runner.turn()
            except OutOfMemory:
                heats[name] = None
                continue
            heats[name] = runner.seconds[0]
            if job.device != "cpu":  # sharing a GPU's memory would hold the others back
                _take_turns([runner], fewest_turns)
                runner.__exit__()
            if best is None or median(runner.seconds) < median(best.seconds):
                runner, best, best_name = best, runner, name
            if runner:
                runner.__exit__()
        running.enter_context(ours).turn()
        _take_turns([best, ours] if best and job.device == "cpu" else [ours], fewest_turns)
    result = ours.figures | {"seconds": median(ours.seconds), "turns": ours.seconds}
    if best is None:
        return result
    peer = {"setting": best_name, "seconds": median(best.seconds), "turns": best.seconds, "heats": heats}
    return result | {"peer": peer | {"peak_bytes": best.figures["peak_bytes"]}}


def _take_turns(runners: list[Runner], fewest: int) -> None:
    while (taken := len(runners[0].seconds)) < fewest or (
        taken < MOST_TURNS and sum(sum(runner.seconds) for runner in runners) < ENOUGH_SECONDS
    ):
        for runner in runners:
            runner.turn()
