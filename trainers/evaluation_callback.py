"""Retrieval measures during training, since a falling loss says little about them."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..corpora import Collection, Run, Source, open_collection, read_documents, report_missing_documents
from ..modeling_cocondenser.errors import InputError
from ..retrieval.evaluation_inputs import QrelsSource, QueriesSource
from ..retrieval.scoring import Scorer
from .development import search_together

if TYPE_CHECKING:
    from ..modeling_cocondenser import DenseRetriever

logger = logging.getLogger(__name__)


class RetrievalEvaluationCallback(TrainerCallback):
    """Logs `eval_nDCG@10` and the like before training, every `every` steps, and at the end.

    The values go to `state.log_history`; given `trainer`, they also reach its reporters, such as TensorBoard.
    Every process searches its share of the documents and gets the same values.
    """

    def __init__(
        self,
        documents: Source,
        queries: QueriesSource,
        qrels: QrelsSource,
        metrics: str | Sequence[str] | None = None,
        *,
        every: int | None = None,
        relevance_level: int = 1,
        exclude_self: bool = False,
        trainer: Trainer | None = None,
    ) -> None:
        if every is not None and every < 1:
            raise InputError(f"every is {every}; give a number of steps, or None to evaluate at the start and end.")
        self.scorer = Scorer(qrels, metrics, relevance_level=relevance_level, exclude_self=exclude_self)
        self.queries = self.scorer.labelled_queries(queries)
        self.documents = list(read_documents(documents))
        report_missing_documents(self.scorer.qrels, {document.id for document in self.documents})
        self.every = every
        self.trainer = trainer
        self._logged_step: int | None = None
        self._latest: dict[str, float] = {}

    @classmethod
    def from_collection(
        cls, data: str | PathLike[str] | Collection, split: str, **options: Any
    ) -> RetrievalEvaluationCallback:
        collection = data if isinstance(data, Collection) else open_collection(data)
        return cls(collection.documents(), collection.queries(split), collection.qrels(split), **options)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._logged_step = None
        if state.global_step == 0:  # a resumed run has the starting point in its history
            self._log(state, control, kwargs["model"])

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.every and state.global_step % self.every == 0:
            self._log(state, control, kwargs["model"])

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._log(state, control, kwargs["model"])
        self._logged_step = None  # the trainer may have gone back to its best checkpoint

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Join the trainer's own evaluation, so that `metric_for_best_model` can name a retrieval measure."""
        self._log(state, control, kwargs["model"])
        kwargs["metrics"].update(self._latest)

    def _log(self, state: TrainerState, control: TrainerControl, model: DenseRetriever) -> None:
        if self._logged_step == state.global_step:
            return
        metrics = self.scorer.score(self._search(model)).metrics
        self._logged_step = state.global_step
        self._latest = {f"eval_{name}": value for name, value in metrics.items()}
        if self.trainer is not None:
            loss_is_due = control.should_log  # `Trainer.log` clears this, which would drop the step's loss
            self.trainer.log(dict(self._latest))
            control.should_log = loss_is_due
            return
        state.log_history.append(self._latest | {"epoch": state.epoch or 0, "step": state.global_step})
        if state.is_world_process_zero:
            values = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
            logger.info("Step %d: %s", state.global_step, values)

    def _search(self, model: DenseRetriever) -> Run:
        run = search_together(model, self.documents, self.queries, self.scorer.depth + self.scorer.exclude_self)
        return self.scorer.counted_results(run, self.scorer.depth)
