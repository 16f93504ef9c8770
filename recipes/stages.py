"""One stage of fine-tuning: a ranker, a tuning and its examples, trained in a folder until it is finished."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import set_seed

from .. import modeling_cocondenser as modeling
from ..corpora import TrainingExample
from ..corpora.finetuning import FinetuningData, Sampling, Teacher
from ..model_cards import Stage
from ..modeling_cocondenser import InputError
from ..modeling_cocondenser.loading import load_config, own_class
from ..modeling_cocondenser.modeling_monobert import is_cross_encoder
from ..trainers import Development, RetrieverTrainer, tune
from ..trainers.tuning import TuningOptions
from .options import options_of
from .plans import RANKERS
from .training import training_arguments

logger = logging.getLogger(__name__)


def ranker_of(name: Any, **hub: Any) -> str:
    """The ranker that a model already is. A backbone becomes a dense one."""
    if own := own_class(name, **hub):
        return next((ranker for ranker, kind in RANKERS.items() if kind == own.__name__), "dense")
    return "monobert" if is_cross_encoder(load_config(name, **hub)) else "dense"


def open_ranker(ranker: str, name: Any, seed: int, **options: Any) -> Any:
    if ranker not in RANKERS:
        raise InputError(f"--ranker {ranker} is unknown; choose from {', '.join(RANKERS)}.")
    set_seed(seed)  # a new head is drawn from it
    model = getattr(modeling, RANKERS[ranker]).from_backbone(name, **options)
    if model.settings.document_max_length and not model.has_windows:
        raise InputError("--document-max-length is for twinbert and monobert; the other rankers read --max-length.")
    return model


@dataclass
class Trained:
    """What a finished stage records beside its model."""

    steps: int
    kept_step: int
    minutes: float
    parameters: int  # the trained ones
    metrics: dict[str, float]  # of the kept weights, on the development queries
    history: list[dict[str, Any]] = field(repr=False)


def train_stage(
    model: Any,
    tuning: str,
    examples: Sequence[TrainingExample],
    folder: Path,
    options: Mapping[str, Any],
    *,
    development: Development | None,
    keep_best: bool = True,
    teacher: Teacher | None = None,
    card: tuple[Stage, dict[str, Any]] | None = None,
) -> tuple[Any, Trained]:
    """Train from the newest checkpoint in `folder`, if there is one. `card` is the stage and its identity."""
    arguments = training_arguments(folder, options)
    set_seed(arguments.seed)  # new modules are drawn from it
    if tuning != "query-only":  # `encode_*` should return the vectors that the loss compares
        model.configure(normalize=model.settings.unit_scores)
    model = tune(model, tuning, **options_of(TuningOptions, options))
    data = FinetuningData(examples, model, teacher=teacher, **options_of(Sampling, options))
    trainer = RetrieverTrainer(model, arguments, train_dataset=data, eval_dataset=development, keep_best=keep_best)
    parameters = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if model.tuning and trainer.is_world_process_zero():
        logger.info("Tuning %s: %s of %s parameters.", tuning, f"{parameters:,}", f"{model.num_parameters():,}")
    if card:
        trainer.describe(*card)
    trainer.train(resume_from_checkpoint=True)
    state, minutes = trainer.state, round(trainer.schedule.state.seconds / 60, 2)
    return model, Trained(
        state.global_step, trainer.kept_step, minutes, parameters, trainer.kept_metrics(), state.log_history
    )
