"""`lineage.json`: the stages that made a model, in a form that is fit to publish."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from ..modeling_cocondenser import __version__
from ..modeling_cocondenser.errors import InputError
from .privacy import hub_repository, public_options, public_source
from .terms import check_license, known_data

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
LINEAGE = "lineage.json"
CARD_OPTIONS = ("license", "data_name", "data_terms")
THIS_MODEL, STARTING_MODEL = "this model", "starting model"
CURVE_POINTS = 200
# The training loss and its terms; the held-out loss and measures.
_CURVE = re.compile(r"(?!train_|eval_).*loss|eval_loss|eval_(?!.*(loss|runtime|second)$).+")


@dataclass
class Stage:
    """One command's work, with its inputs as the user gave them. Paths and tokens are removed when it is recorded."""

    job: str  # a command, or the class of a trainer that was used from Python
    model: Any  # what it started from
    data: Mapping[str, Any] = field(default_factory=dict)  # option -> source, such as {"corpus": path}
    options: Mapping[str, Any] = field(default_factory=dict)  # all others, those in CARD_OPTIONS too
    preset: str | None = None  # the name of the paper's preset that it followed
    steps: int = 0
    minutes: float = 0.0
    counts: Mapping[str, int] = field(default_factory=dict)
    history: Sequence[Mapping[str, Any]] = ()  # a trainer's `log_history`, or several joined
    results: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # system -> metric -> value
    results_note: str = ""  # what the results were measured on
    earlier: Sequence["StageRecord"] | None = None  # by default, the stages that `model` records


@dataclass
class Results:
    data: str
    note: str
    systems: dict[str, dict[str, float]]

    @classmethod
    def of(cls, data: str, note: str, systems: Mapping[str, Mapping[str, float]]) -> "Results":
        finite = {
            system: {metric: float(value) for metric, value in values.items() if math.isfinite(value)}
            for system, values in systems.items()
        }
        return cls(data, note, finite)


@dataclass
class StageRecord:
    job: str
    release: str  # of this library, whose defaults filled in the other options
    base_model: str | None  # a Hub name; None for a local folder
    data: dict[str, str]  # Hub names and placeholders
    data_name: str | None
    data_terms: str | None
    known_data: list[str]
    preset: str | None
    options: dict[str, Any]
    steps: int
    minutes: float
    counts: dict[str, int]
    curves: dict[str, list[tuple[int, float]]]

    @classmethod
    def of(cls, stage: Stage) -> "StageRecord":
        data = {option: source for option, source in stage.data.items() if source is not None}
        options = {name: value for name, value in stage.options.items() if name not in CARD_OPTIONS}
        name = stage.options.get("data_name")
        start = {f"eval_{metric}": value for metric, value in stage.results.get(STARTING_MODEL, {}).items()}
        logged = {key for entry in stage.history if entry.get("step") for key in entry}
        history = [{"step": 0} | {key: start[key] for key in start if key in logged}, *stage.history]
        return cls(
            job=stage.job,
            release=__version__,
            base_model=hub_repository(stage.model),
            data={option: public_source(option, source) for option, source in data.items()},
            data_name=name,
            data_terms=stage.options.get("data_terms"),
            known_data=known_data([*data.values(), name, stage.preset, stage.model, options.get("teacher")]),
            preset=stage.preset,
            options=public_options(options),
            steps=int(stage.steps),
            minutes=round(float(stage.minutes), 2),
            counts={what: int(count) for what, count in stage.counts.items()},
            curves=_curves(history),
        )


def _curves(history: Sequence[Mapping[str, Any]]) -> dict[str, list[tuple[int, float]]]:
    """The losses and the held-out measures. Where the step falls back, another round has begun."""
    curves: dict[str, list[tuple[int, float]]] = {}
    earlier_rounds = previous = 0
    for entry in history:
        step = int(entry.get("step", previous))
        earlier_rounds, previous = earlier_rounds + (previous if step < previous else 0), step
        for name, value in entry.items():
            if _CURVE.fullmatch(name) and isinstance(value, Real) and math.isfinite(value):
                curves.setdefault(name, []).append((earlier_rounds + step, float(f"{float(value):.5g}")))
    return {name: [*points[: -1 : 1 + len(points) // CURVE_POINTS], points[-1]] for name, points in curves.items()}


@dataclass
class Lineage:
    """Later models inherit the stages. The licence and the results are this model's alone."""

    stages: list[StageRecord] = field(default_factory=list)
    results: list[Results] = field(default_factory=list)
    license: str | None = None

    @classmethod
    def ending_in(cls, stage: Stage) -> "Lineage":
        record = StageRecord.of(stage)
        results = [
            Results.of(f"{record.data_name or 'Training data'}, held-out part", stage.results_note, stage.results)
        ]
        stages = [*(inherited_stages(stage) if stage.earlier is None else stage.earlier), record]
        return cls(stages, results if stage.results else [], check_license(stage.options.get("license")))

    @classmethod
    def parse(cls, stored: Any, where: Any) -> "Lineage":
        try:
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"The {LINEAGE} of {where} has format version {stored['format_version']}; upgrade cocondenser."
                )
            stages = [StageRecord(**stage) for stage in stored["stages"]]
            return cls(stages, [Results(**results) for results in stored["results"]], stored["license"])
        except (KeyError, TypeError) as error:
            raise InputError(f"The {LINEAGE} of {where} is damaged; restore it or delete it.") from error

    @classmethod
    def read(cls, folder: Path) -> "Lineage":
        """Empty for a model that was saved without one."""
        if not (folder / LINEAGE).is_file():
            return cls()
        try:
            stored = json.loads((folder / LINEAGE).read_bytes())
        except ValueError:
            stored = None
        return cls.parse(stored, folder)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})

    def amend(self, license: str | None = None, data_name: str | None = None, data_terms: str | None = None) -> None:
        """Add what the user says after the run. The data are those of the last stage."""
        self.license = check_license(license) or self.license
        if not (data_name or data_terms):
            return
        if not self.stages:
            self.stages.append(StageRecord.of(Stage("unrecorded", None)))
        last = self.stages[-1]
        last.data_name, last.data_terms = data_name or last.data_name, data_terms or last.data_terms
        last.known_data = list(dict.fromkeys([*last.known_data, *known_data([data_name])]))


def inherited_stages(stage: Stage) -> list[StageRecord]:
    from ..modeling_cocondenser.loading import read_json  # it imports torch, which `push` does without

    if not stage.model:
        return []
    try:
        stored = read_json(stage.model, LINEAGE, revision=stage.options.get("revision"))
        return Lineage.parse(stored, stage.model).stages if stored else []
    except Exception as error:  # a card must not end a run, whatever the Hub or the file does
        logger.warning("The card leaves out the starting model's own stages: %s", error)
        return []
