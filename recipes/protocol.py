"""The semi-Siamese paper's experiment: rankers and tunings compared by cross-validation (Jung et al., 2022)."""

import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from random import Random
from statistics import fmean, stdev
from typing import Any

from ..corpora import Columns, Document, TrainingExample, open_collection
from ..corpora.finetuning import Sampling
from ..corpora.sampling import fingerprint_of
from ..corpora.task import Corpus
from ..modeling_cocondenser import InputError, Settings
from ..retrieval import BM25
from ..retrieval.evaluation_inputs import RunSource, as_run
from ..retrieval.measures import top_documents
from ..trainers import Development
from ..trainers.tuning import TWO_SIDED, TuningOptions, check_tunings
from .options import options_of, options_of_all
from .output import open_run_folder
from .plans import Design, tunings_of
from .stages import open_ranker, train_stage
from .training import connect_processes, run_identity, training_arguments
from .usage import protocol_options

logger = logging.getLogger(__name__)

METRICS = ("P@20", "nDCG@5", "nDCG@20")
PAPER_TUNINGS = (
    *("full", "prompt", "prefix", "lora", "lora-dense", "prefix,lora", "lora,prefix"),
    *("ss-prefix", "ss-lora", "prefix,ss-lora", "ss-lora,prefix"),
)
# The paper's lengths, as totals: 20 pieces of a query, and 800 of a document in windows of 489.
PAPER_SETTINGS: dict[str, dict[str, Any]] = {
    "dense": {},
    "monobert": {"query_max_length": 22, "passage_max_length": 512, "document_max_length": 800},
    "twinbert": {"query_max_length": 22, "passage_max_length": 491, "document_max_length": 800},
    "colbert": {"query_max_length": 21, "passage_max_length": 512, "score_prompt": True},
}


@dataclass
class ProtocolRow:
    ranker: str
    tuning: str
    trained_parameters: int  # the head included; for a hybrid, of its last stage
    metrics: dict[str, float]
    by_seed: dict[str, list[float]]
    p_values: dict[str, float] = field(default_factory=dict)  # of being no better than full tuning


@dataclass
class ProtocolResult:
    first_stage: dict[str, float]
    rows: list[ProtocolRow]

    def table(self) -> str:
        """In Markdown. One star marks p <= 0.05 against full tuning, and two p <= 0.01."""

        def cell(row: ProtocolRow, metric: str) -> str:
            stars = sum(row.p_values.get(metric, 1) <= level for level in (0.05, 0.01))
            return f"{row.metrics[metric]:.4f}" + "\\*" * stars

        lines = [["Ranker", "Tuning", "Trained", *METRICS], ["---"] * (3 + len(METRICS))]
        lines.append(["first stage", "", "", *(f"{self.first_stage[metric]:.4f}" for metric in METRICS)])
        lines += [[r.ranker, r.tuning, f"{r.trained_parameters:,}", *(cell(r, m) for m in METRICS)] for r in self.rows]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def better_than(results: Sequence[float], reference: Sequence[float]) -> float:
    """The paper's test over seeds: the p-value of a one-tailed, unpaired t-test with equal variances."""
    from scipy.stats import t

    gain, spread = fmean(results) - fmean(reference), stdev(results) ** 2 + stdev(reference) ** 2
    if not spread:  # seeds that agree exactly measure no noise, and so no significance
        return 1.0
    return float(t.sf(gain / (spread / len(results)) ** 0.5, 2 * len(results) - 2))


def run_protocol(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    rankers: Sequence[str] = ("monobert", "twinbert", "colbert"),
    tunings: Sequence[str] = PAPER_TUNINGS,
    run: RunSource | None = None,
    split: str = "test",
    config: str | os.PathLike[str] | None = None,
    columns: Columns | None = None,
    **options: Any,
) -> ProtocolResult:
    """Cross-validate each ranker with each tuning that applies to it, reranking `run` (default: BM25's).

    Each of the split's folds is tested once, by a model that the next fold validated and the others trained.
    Calling it again resumes, also with more rankers or tunings. The table is written to `output`/table.md.
    """
    options = protocol_options(config, tunings, options)
    design, processes = Design(**options_of(Design, options)), connect_processes(options)
    first_seed = training_arguments(Path(output), options).seed
    methods = [
        (ranker, tuning)
        for ranker, tuning in product(rankers, tunings)
        if ranker != "monobert" or set(TWO_SIDED).isdisjoint(tunings_of(tuning))
    ]
    if not methods:
        raise InputError("None of these tunings applies to these rankers; monoBERT has no sides to tune apart.")

    with open_run_folder(output, processes) as folder:
        experiment = _Experiment(model, _judged_candidates(data, split, run, design.top_k, columns), design, options)
        for ranker, tuning in methods:
            start = experiment.open(ranker, tuning, first_seed)
            check_tunings(start, tunings_of(tuning), TuningOptions(**options_of(TuningOptions, options)))
        shape = options_of_all((Design, Sampling, TuningOptions, Settings), options)
        shape.pop("seeds", None)  # a rerun may add some
        backbone = open_ranker("dense", model, first_seed)
        folder.claim(run_identity("protocol", backbone, fingerprint_of([experiment.whole]), options) | shape)
        rows = []
        for ranker, tuning in methods:
            by_seed: dict[str, list[float]] = {metric: [] for metric in METRICS}
            for seed in range(first_seed, first_seed + design.seeds):
                works = (folder.path / ranker / tuning / f"seed-{seed}-fold-{fold}" for fold in range(design.folds))
                folds = [experiment.result(ranker, tuning, seed, fold, work) for fold, work in enumerate(works)]
                for metric, values in by_seed.items():
                    values.append(fmean(fold["metrics"][metric] for fold in folds))
            means = {metric: fmean(values) for metric, values in by_seed.items()}
            rows.append(ProtocolRow(ranker, tuning, folds[0]["parameters"], means, by_seed))
        for row, full in product(rows, rows):
            if design.seeds > 1 and full.tuning == "full" and full.ranker == row.ranker and row is not full:
                row.p_values = {metric: better_than(row.by_seed[metric], full.by_seed[metric]) for metric in METRICS}
        first_stage = [experiment.part([fold]).first_stage() for fold in range(design.folds)]
        result = ProtocolResult({metric: fmean(fold[metric] for fold in first_stage) for metric in METRICS}, rows)
        folder.finish({}, lambda staging: (staging / "table.md").write_text(result.table()))
    return result


def _judged_candidates(
    data: Any, split: str, run: RunSource | None, top_k: int, columns: Columns | None
) -> Development:
    collection = open_collection(data, columns)
    queries, corpus = collection.queries(split), Corpus(lambda: collection.documents(split))
    hits = BM25(corpus).search(queries, top_k) if run is None else as_run(run)
    candidates = {query: top_documents(hits.get(query, {}), top_k) for query in queries}
    needed = {id_ for ids in candidates.values() for id_ in ids}
    documents = corpus.find(needed)
    if missing := needed - documents.keys():
        raise InputError(f"{len(missing)} of the run's documents are not in the corpus, such as {min(missing)!r}.")
    return Development(queries, collection.qrels(split), documents, candidates, True, METRICS)


class _Experiment:
    def __init__(self, model: Any, whole: Development, design: Design, options: dict[str, Any]) -> None:
        if len(whole.queries) < design.folds:
            raise InputError(f"{len(whole.queries)} judged queries cannot fill {design.folds} folds.")
        self.model, self.whole, self.design, self.options = model, whole, design, options
        self.order = Random(0).sample(sorted(whole.queries), len(whole.queries))
        self.processes = connect_processes(options)

    def part(self, folds: Sequence[int]) -> Development:
        whole, ids = self.whole, [id_ for fold in folds for id_ in self.order[fold :: self.design.folds]]
        queries, candidates = ({id_: own[id_] for id_ in ids} for own in (whole.queries, whole.candidates))
        return Development(queries, whole.qrels, whole.documents, candidates, True, METRICS)  # type: ignore[arg-type]

    def open(self, ranker: str, tuning: str, seed: int) -> Any:
        given = options_of(Settings, self.options)
        model = open_ranker(ranker, self.model, seed, **given)
        paper = {name: value for name, value in PAPER_SETTINGS[ranker].items() if name not in given}
        if "passage_max_length" in paper:
            prompt = TuningOptions(**options_of(TuningOptions, self.options)).virtual_tokens * ("prompt" in tuning)
            paper["passage_max_length"] = min(paper["passage_max_length"], model.position_limit) - prompt
        model.configure(**paper)
        return model

    def result(self, ranker: str, tuning: str, seed: int, fold: int, work: Path) -> dict[str, Any]:
        design, validating = self.design, (fold + 1) % self.design.folds
        with open_run_folder(work, self.processes) as folder:
            if finished := folder.claim({"job": "protocol"}):
                return finished
            logger.info("%s, %s: seed %d, fold %d of %d", ranker, tuning, seed, fold + 1, design.folds)
            examples = list(_triples(self.part([n for n in range(design.folds) if n not in (fold, validating)])))
            model = self.open(ranker, tuning, seed)
            for number, name in enumerate(tunings_of(tuning)):
                epochs = design.later_epochs if number else design.epochs
                options = self.options | {"seed": seed, "max_steps": epochs * design.updates}
                options |= {"eval_strategy": "steps", "eval_steps": design.updates, "save_strategy": "no"}
                if name in ("full", "query-only"):
                    options["learning_rate"] = design.backbone_learning_rate
                stage = work / "checkpoints" / f"stage-{number + 1}"
                model, trained = train_stage(model, name, examples, stage, options, development=self.part([validating]))
            result = {"metrics": self.part([fold]).measure(model), "parameters": trained.parameters}
            folder.finish(result)
            self.processes.on_first(lambda: shutil.rmtree(work / "checkpoints"))
        return result


def _triples(training: Development) -> Iterator[TrainingExample]:
    """Both kinds of document come from a query's candidates. A query that lacks either is skipped."""
    for id_, query in training.queries.items():
        pools: tuple[list[Document], list[Document]] = [], []
        for candidate in training.candidates[id_]:
            pools[training.qrels[id_].get(candidate, 0) <= 0].append(training.documents[candidate])
        if all(pools):
            yield TrainingExample(query, *pools, query_id=id_)
