"""Queries with relevant passages in, a ranker out."""

import json
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..corpora import Columns, Source, TrainingExample
from ..corpora.finetuning import Sampling, Teacher
from ..corpora.relevance import Relevance
from ..corpora.sampling import fingerprint_of
from ..corpora.task import Task
from ..model_cards import STARTING_MODEL, THIS_MODEL, Stage, write_card
from ..modeling_cocondenser import InputError, Settings
from ..retrieval.mining import DenseSearch, LexicalSearch, Search, mine_negatives
from ..trainers import Development
from ..trainers.tuning import TuningOptions, check_tunings
from .defaults import finetuning_defaults, tuning_defaults
from .development import build_development
from .mining import load_teacher, with_both_pools
from .options import merged, options_of, options_of_all, preset_names, typed
from .output import RunFolder, open_run_folder
from .plans import Plan, tunings_of
from .stages import Trained, open_ranker, ranker_of, train_stage
from .training import TrainingResult, column_options, connect_processes, push_run, run_identity, training_arguments
from .usage import check_rounds, finetuning_options

logger = logging.getLogger(__name__)

SEARCHES = "searches"


@dataclass
class FinetuningResult(TrainingResult):
    development: dict[str, dict[str, float]] = field(default_factory=dict)  # for the start, BM25 and each stage
    development_note: str = ""
    kept: str = ""  # the row of `development` that was saved


def finetune(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    train: Source | None = None,
    corpus: Source | None = None,
    queries: Source | None = None,
    dev: Source | None = None,
    config: str | os.PathLike[str] | None = None,
    columns: Columns | None = None,
    **options: Any,
) -> FinetuningResult:
    """Fine-tune `model` on the training split of the collection `data`, or on the rows in `train`.

    Calling it again resumes, or returns the finished result. `options` override `config`: `ranker`, `tuning`,
    `teacher`, `max_length`, and the fields of `Plan`, `Sampling`, `TuningOptions`, `Settings` and
    `CachedTrainingArguments`.
    """
    if output is None:
        raise InputError("Give --output, the folder for the model.")
    options = finetuning_options(config, options)
    processes = connect_processes(options)
    arguments = training_arguments(Path(output), options)  # bad options fail before any work

    with open_run_folder(output, processes) as folder:
        job = _Job(model, folder, options, arguments.seed)
        task = Task.read(data, train, corpus, queries, dev, columns)
        sources = {"data": data, "train": train, "corpus": corpus, "queries": queries, "dev": dev}
        card = Stage("finetune", model, sources, job.options | column_options(columns))
        card.preset = str(config) if config in preset_names() else None
        try:
            result = folder.claim(job.identify(task)) or job.run(task, card)
        except InputError:
            # The corrected command must find the folder free, unless there is training in it to lose.
            if processes.rank == 0 and job.has_begun and not any(folder.path.rglob("*.safetensors")):
                shutil.rmtree(folder.path / SEARCHES, ignore_errors=True)
                with suppress(OSError):
                    job.stage_folder(job.label(1, 1)).rmdir()
            raise
        if not job.has_begun:
            logger.info("%s already holds this finished run.", folder.path)
        return FinetuningResult(output=str(folder.path), **result, pushed_to=push_run(folder, arguments))


class _Job:
    """Each round starts from the starting model, and trains each tuning in turn. The last stage trains in the root."""

    def __init__(self, name: Any, folder: RunFolder, options: dict[str, Any], seed: int) -> None:
        self.name, self.folder, self.seed, self.has_begun = name, folder, seed, False
        self.plan = Plan(**options_of(Plan, options))
        self.hub = {"revision": options["revision"]} if "revision" in options else {}
        self.ranker = typed("ranker", options.get("ranker") or ranker_of(name, **self.hub), str)
        self.tunings = tunings_of(options.get("tuning", "full"))
        self.settings = options_of(Settings, options)
        self.start = self._open(name)
        self.options = merged(finetuning_defaults(self.start), options) | {"ranker": self.ranker}
        self.sampling = Sampling(**options_of(Sampling, self.options))
        check_tunings(self.start, self.tunings, TuningOptions(**options_of(TuningOptions, self.options)))
        check_rounds(self.options)
        self.teacher: Teacher | None = None
        self.teacher_digest: str | None = None
        if "teacher" in options:
            self.teacher, self.teacher_digest = load_teacher(options["teacher"])

    def _open(self, name: Any) -> Any:
        """The starting model, or an earlier stage's, which has its settings already."""
        options = self.hub | self.settings if name is self.name else {}
        return open_ranker(self.ranker, name, self.seed, **options).to(self.folder.processes.device)

    def identify(self, task: Task) -> dict[str, Any]:
        shape = options_of_all((Plan, Sampling, TuningOptions), self.options)
        judged = task.development and [task.development.queries, task.development.qrels]
        self.identity = (
            {"ranker": self.ranker, "tuning": ",".join(self.tunings), "teacher": self.teacher_digest}
            | shape
            | run_identity("finetune", self.start, fingerprint_of(task.examples), self.options)
            | {"corpus": task.corpus.fingerprint, "development": fingerprint_of([judged])}
        )
        return self.identity

    def run(self, task: Task, card: Stage) -> dict[str, Any]:
        self.has_begun, self.task, self.card = True, task, card
        examples, self.development = self._prepare()
        short = sum(len(example.negatives) < self.sampling.negatives for example in examples)
        counts = card.counts = {"queries": len(examples), "short_of_negatives": short}
        self._say("%d training queries; %d are short of hard negatives.", len(examples), short)

        self.stages: dict[str, Trained] = {}
        self.models: dict[str, Any] = {STARTING_MODEL: self.name}
        source, own = self.name, examples
        for round_number in range(1, self.plan.rounds + 1):
            if round_number > 1:
                self._say("Mining negatives for round %d.", round_number)
                search = DenseSearch(task.corpus, self._open(source))
                mined = self._mine(search, examples, f"round-{round_number}", self.plan.mining_depth)
                own = examples + mined if self.plan.separate_pools else list(map(with_both_pools, examples, mined))
                del search
            source = self.name
            for number, tuning in enumerate(self.tunings, start=1):
                source = self._stage(self.label(round_number, number), source, tuning, own)
        return self._finish(counts)

    def label(self, round_number: int, tuning_number: int) -> str:
        round_name = f"round {round_number}" if self.plan.rounds > 1 else ""
        tuning_name = f"stage {tuning_number}" if len(self.tunings) > 1 else ""
        return f"{round_name} {tuning_name}".strip() or "fine-tuned"

    def stage_folder(self, label: str) -> Path:
        return self.folder.path / label.replace(" ", "-")

    def _prepare(self) -> tuple[list[TrainingExample], Development | None]:
        task, plan, bm25 = self.task, self.plan, LexicalSearch(self.task.corpus)
        if plan.require_negatives:
            task.examples = [example for example in task.examples if example.negatives]
        if plan.hold_out:
            task.hold_out()
        self.relevance, examples = Relevance(task.examples), task.examples
        if self.sampling.negatives and (lacking := [example for example in examples if not example.negatives]):
            filled = iter(self._mine(bm25, lacking, "bm25", 0))
            examples = [example if example.negatives else next(filled) for example in examples]
        if task.development is None or not plan.hold_out:
            return examples, None
        work, reranks = self.folder.path / SEARCHES / "development", self.ranker != "dense"
        return examples, build_development(
            task.development, task.corpus, bm25, work, reranks=reranks, most_documents=plan.dev_documents
        )

    def _mine(self, search: Search, examples: list[TrainingExample], name: str, depth: int) -> list[TrainingExample]:
        count, work = max(self.plan.negative_pool, self.sampling.negatives), self.folder.path / SEARCHES / name
        drawing = {"depth": max(depth, count), "count": count, "seed": self.seed}
        return mine_negatives(search, self.task.corpus, examples, work, relevance=self.relevance, **drawing)

    def _stage(self, label: str, source: Any, tuning: str, examples: list[TrainingExample]) -> Any:
        """Train one stage, unless it is finished. Returns its model's folder or, from the last stage, the model."""
        total = self.plan.rounds * len(self.tunings)
        options = merged(tuning_defaults(self.start, tuning), self.options)
        if "max_minutes" in options:
            options["max_minutes"] = typed("max_minutes", options["max_minutes"], float) / total
        if self.stages and self.plan.later_epochs and "num_train_epochs" in options:
            options["num_train_epochs"] = self.plan.later_epochs

        def train(path: Path) -> tuple[Any, Trained]:
            if total > 1:
                self._say("Training %s.", label)
            return train_stage(
                self._open(source),
                tuning,
                examples,
                path,
                options,
                development=self.development,
                keep_best=self.plan.keep_best,
                teacher=self.teacher,
                card=(self.card, self.identity | {"stage": label}),
            )

        if len(self.stages) == total - 1:
            self.models[label], self.stages[label] = train(self.folder.path)
            return self.models[label]
        with open_run_folder(self.stage_folder(label), self.folder.processes) as folder:
            if not (recorded := folder.claim({"job": "finetune", "stage": label})):
                model, trained = train(folder.path)
                card = replace(self.card, steps=trained.steps, minutes=trained.minutes, history=trained.history)
                folder.finish(recorded := asdict(trained), partial(_save, model, card))
        self.models[label], self.stages[label] = folder.path, Trained(**recorded)
        return folder.path

    def _finish(self, counts: dict[str, int]) -> dict[str, Any]:
        table, kept, development = {}, list(self.stages)[-1], self.development
        if development:
            table = {STARTING_MODEL: development.measure(self.start), "BM25": development.first_stage()}
            table |= {label: stage.metrics for label, stage in self.stages.items()}
            if self.plan.keep_best:  # a tie goes to the later
                kept = max(reversed(self.models), key=lambda label: table[label][development.metrics[0]])
            kept = self.folder.processes.on_first(lambda: kept)
            self.card.results = {THIS_MODEL: table[kept], STARTING_MODEL: table[STARTING_MODEL], "BM25": table["BM25"]}
            self.card.results_note = development.note + " They also chose the checkpoint." * self.plan.keep_best
        stages = list(self.stages.values())
        self.card.steps, self.card.minutes = sum(s.steps for s in stages), round(sum(s.minutes for s in stages), 2)
        self.card.history = [entry for stage in stages for entry in stage.history]
        result: dict[str, Any] = {
            "steps": self.card.steps,
            "minutes": self.card.minutes,
            "before": table.get(STARTING_MODEL, {}),
            "after": table.get(kept, {}),
            "counts": counts | {"trained_parameters": stages[-1].parameters},
            "development": table,
            "development_note": development.note if development else "",
            "kept": kept,
        }
        if kept in self.stages:
            result["counts"]["kept_step"] = self.stages[kept].kept_step
        else:
            self.card.results_note += " Training did not improve on the starting model, whose weights these are."

        best = self.models[kept]
        self.folder.finish(
            result, partial(_save, self._open(best) if isinstance(best, str | os.PathLike) else best, self.card)
        )
        return result

    def _say(self, message: str, *values: Any) -> None:
        if self.folder.processes.rank == 0:
            logger.info(message, *values)


def _save(model: Any, card: Stage, folder: Path) -> None:
    model.save_pretrained(folder)
    write_card(folder, card)
    log = {"global_step": card.steps, "log_history": card.history}
    (folder / "trainer_state.json").write_text(json.dumps(log, indent=2))
