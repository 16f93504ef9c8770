"""Whole commands, from the start of their process to its end: imports, loading and saving count."""

import json
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from threading import Event, Thread
from typing import Any

import psutil
import race
from job import Job, Turns

HERE, PROGRAMS = Path(__file__).parent, Path(sys.executable).parent
SCRIPT = """
import importlib, json, sys
from job import Job
module, function, job, steps, options = json.loads(sys.argv[1])
getattr(importlib.import_module(module), function)(Job(**job), [False] * steps, **options)
"""


def command(job: Job, turns: Turns, line: str, before: str | None = None, status: int = 0) -> None:
    """`line` may name {model}, {data}, {root} and a new {output}. `before` is run once, and not timed."""

    def words(text: str) -> list[str]:
        names = {"model": job.model, "data": job.folder, "root": HERE.parents[1], **job.options}
        output = Path(tempfile.mkdtemp(dir=job.folder), "output")
        program, *rest = (word.format(output=output, **names) for word in shlex.split(text))
        return [str(PROGRAMS / program), *rest]

    if before:
        _run(words(before))
    for warms_up in turns:
        if not warms_up:
            _run(words(line), status)


def script(job: Job, turns: Turns, function: str, **options: Any) -> None:
    """A contender as a script of its own, which saves nothing."""
    call = json.dumps([*function.split("."), asdict(job), job.options.get("steps", 1), options])
    for warms_up in turns:
        if not warms_up:
            _run([sys.executable, "-c", SCRIPT, call])


def _run(words: list[str], status: int = 0) -> None:
    with subprocess.Popen(words, cwd=HERE, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        ended = Event()
        watcher = Thread(target=_watch_memory, args=(psutil.Process(process.pid), ended))
        watcher.start()
        errors = process.communicate()[1]
        ended.set()
        watcher.join()
    if process.returncode != status:
        raise RuntimeError(f"{shlex.join(words)} ended with {process.returncode}:\n{errors[-2000:]}")


def _watch_memory(process: psutil.Process, ended: Event) -> None:
    """Sampled, because the system's own peak would leave out a launcher's children and count this parent."""
    peak, pause = 0, 0.01
    while not ended.wait(pause):
        with suppress(psutil.Error):
            peak = max(peak, sum(own.memory_info().rss for own in [process, *process.children(recursive=True)]))
        pause = min(0.1, pause * 1.2)
    race.REPORTED["peak_bytes"] = peak
