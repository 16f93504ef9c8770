"""A `Trainer` whose runs survive a kill: atomic checkpoints, a save on a signal, and limits in minutes."""

import copy
import json
import logging
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_callback import ExportableState

from ..modeling_cocondenser.errors import InputError
from .arguments import CachedTrainingArguments, refuse_inexact_setup, refuse_unsupported
from .checkpoints import StopSignals, checkpoint_step, keep_newest, list_checkpoints, publish, staging_folder
from .gradient_cache import StepAbandoned
from .hub import BEST
from .memory import activation_bytes, chunk_tokens_for
from .optimizer_state import OPTIMIZER_STATE, load_state, save_state
from .processes import Processes
from .progress import ProgressReport
from .publishing import PublishingTrainer
from .schedule import RunState, Schedule

logger = logging.getLogger(__name__)

RUN_STATE = "run_state.json"


def own_arguments(args: TrainingArguments | None) -> CachedTrainingArguments:
    """A copy to adjust. Stock arguments gain the added fields, whose defaults are class attributes."""
    if args is None:
        return CachedTrainingArguments()
    refuse_unsupported(args)
    own = copy.copy(args)
    if not isinstance(own, CachedTrainingArguments):
        own.__class__ = CachedTrainingArguments
    return own


class _StepBoundary(TrainerCallback):
    def __init__(self, trainer: "ResumableTrainer") -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._begin()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._end_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.trainer._end()


class ResumableTrainer(PublishingTrainer):
    control: Any
    lr_scheduler: Any

    def __init__(self, model: Any, args: CachedTrainingArguments, **kwargs: Any) -> None:
        if not hasattr(model, "plan_chunks"):
            raise InputError(f"{type(model).__name__} cannot be trained here; pass a cocondenser model, unwrapped.")
        if model.precision != "fp32":
            raise InputError(f"This is a copy for inference in {model.precision}; train the model that it was made of.")
        if args.n_gpu > 1:
            logger.warning("Training on one of %d GPUs; start with `accelerate launch` to use all.", args.n_gpu)
            args._n_gpu = 1
        args.ignore_data_skip = True  # batches are numbered, so a resumed run starts at its own
        self.signals = StopSignals()
        self.report = ProgressReport(lambda step: self.schedule.progress(step))
        callbacks = [_StepBoundary(self), *(kwargs.pop("callbacks", None) or []), self.report]
        super().__init__(model=model, args=args, callbacks=callbacks, **kwargs)
        refuse_inexact_setup(args, self.accelerator.distributed_type)
        self.remove_callback(PrinterCallback if args.disable_tqdm else ProgressCallback)
        self.processes = Processes(args.device)
        self.nonfinite_steps = 0
        self._reset_schedule()

    def _reset_schedule(self) -> None:
        self.memory_bytes = activation_bytes(self.model, self.args.memory_gb)
        chunk_tokens = self.args.chunk_tokens or chunk_tokens_for(self.model, self.memory_bytes)
        self.schedule = Schedule(self.args, RunState(chunk_tokens, list(self.model.settings.new_parameters)))

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        """Train. `resume_from_checkpoint=True` continues from the newest checkpoint, if there is one."""
        with self._checkpoints_on_hub(resumes=resume_from_checkpoint is True):
            return self._train_resumably(resume_from_checkpoint, **kwargs)

    def _train_resumably(self, resume_from_checkpoint: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            checkpoints = list_checkpoints(Path(self.args.output_dir))
            steps = self.processes.share([checkpoint_step(checkpoints[-1]) if checkpoints else -1])
            if steps.min() != steps.max():
                raise InputError(
                    f"The machines see different checkpoints in {self.args.output_dir}; use a shared disk."
                )
            resume_from_checkpoint = checkpoints[-1] if checkpoints else None
        self.nonfinite_steps = 0
        self._resumed_from = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        self._reset_schedule()
        self.processes.copy_from_first(self.model.parameters())
        with self.signals:
            try:
                return super().train(str(resume_from_checkpoint) if resume_from_checkpoint else None, **kwargs)
            except StepAbandoned:
                self.model.zero_grad()
                if self.state.global_step > self._saved_step:
                    self._save_checkpoint(self.model, None)
                logger.warning("Stopped after step %d. Run the same command again to resume.", self.state.global_step)
                raise self.signals.exception() from None
            finally:
                self.report.close()

    def _begin(self) -> None:
        self.state.compute_steps(self.args, self.args.max_steps)  # a checkpoint's intervals yield to new ones
        self._saved_step, self._saved_seconds = self.state.global_step, self.schedule.state.seconds
        self._clock_zero = time.monotonic() - self.schedule.state.seconds
        if self._resumed_from:
            self._find_best_checkpoint(self._resumed_from)

    def _find_best_checkpoint(self, resumed: Path) -> None:
        """The path in a checkpoint may be another machine's, in which case `Trainer` forgets the best one."""
        stored = TrainerState.load_from_json(resumed / "trainer_state.json")
        if not stored.best_model_checkpoint:
            return
        step = stored.best_global_step
        itself = resumed if step == stored.global_step else resumed / BEST
        places = (resumed.parent / f"checkpoint-{step}", itself, Path(stored.best_model_checkpoint))
        place = next((str(place) for place in places if place.is_dir()), None)
        best = (place, step, stored.best_metric) if place else (None, None, None)
        self.state.best_model_checkpoint, self.state.best_global_step, self.state.best_metric = best

    def _clock(self) -> float:
        return time.monotonic() - self._clock_zero

    def _end_step(self) -> None:
        run = self.schedule.state
        if run.seconds + run.step_seconds - self._saved_seconds >= 60 * self.args.save_minutes:
            self.control.should_save = True
        if self.schedule.finished(self.state.global_step):
            self.control.should_training_stop = self.control.should_log = True

    def _end(self) -> None:
        pass

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            schedule = torch.optim.lr_scheduler.LambdaLR
            self.lr_scheduler = schedule(optimizer or self.optimizer, lambda step: self.schedule.rate_factor(step))
            self._created_lr_scheduler = True
        return self.lr_scheduler

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Without `training_args.bin`, a pickle that would hold local paths and the Hub token."""
        if not all(parameter.isfinite().all() for parameter in self.model.parameters()):
            raise InputError("The weights are no longer finite, so they are not saved; lower --learning-rate.")
        self.model.save_pretrained(output_dir or self.args.output_dir)

    def _save_weights(self, checkpoint: Path) -> None:
        """What `_load_weights` reads. Unlike `_save`, it need not be a whole model."""
        self._save(str(checkpoint))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.nonfinite_steps:
            return
        self.processes.on_first(self._write_checkpoint)
        self._saved_step, self._saved_seconds = self.state.global_step, self.schedule.state.seconds
        self._note_best()
        self._push_checkpoint(Path(self.args.output_dir, f"checkpoint-{self._saved_step}"))

    def _note_best(self) -> None:
        if self.state.best_global_step == self.state.global_step:
            self.state.best_model_checkpoint = str(Path(self.args.output_dir, f"checkpoint-{self.state.global_step}"))

    def _write_checkpoint(self) -> None:
        output = Path(self.args.output_dir)
        self._note_best()
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                self.state.stateful_callbacks[type(callback).__name__] = callback.state()
        with staging_folder(output) as staging:
            self._save_weights(staging)
            self._describe_checkpoint(staging)
            save_state({name: part.state_dict() for name, part in self._stateful_parts().items()}, staging)
            self.state.save_to_json(staging / "trainer_state.json")
            (staging / RUN_STATE).write_text(json.dumps(asdict(self.schedule.state)))
            publish(staging, output / f"checkpoint-{self.state.global_step}")
        keep_newest(output, self.args.save_total_limit, self.state.best_model_checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not Path(resume_from_checkpoint, RUN_STATE).is_file():
            raise InputError(f"{resume_from_checkpoint} is not a checkpoint to resume from: it has no {RUN_STATE}.")
        stored = json.loads(Path(resume_from_checkpoint, RUN_STATE).read_text())
        if stored["format_version"] > RunState.format_version:
            raise InputError(
                f"{resume_from_checkpoint} has format version {stored['format_version']}; upgrade cocondenser."
            )
        self.schedule.state = RunState(**stored | {"chunk_tokens": self.args.chunk_tokens or stored["chunk_tokens"]})
        self._load_weights(resume_from_checkpoint)
        logger.info("Resuming from %s.", resume_from_checkpoint)

    def _stateful_parts(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler, "scaler": self.accelerator.scaler}
        return {name: part for name, part in parts.items() if part is not None}

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if not Path(checkpoint, OPTIMIZER_STATE).is_file():
            raise InputError(f"{checkpoint} is not a checkpoint to resume from: it has no {OPTIMIZER_STATE}.")
        stored = load_state(Path(checkpoint))
        for name, part in self._stateful_parts().items():
            if name in stored:
                part.load_state_dict(stored[name])

    def _load_scaler(self, checkpoint: str | None) -> None:
        """It is read with the optimiser."""

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint)

    def _load_weights(self, checkpoint: str) -> None:
        stored, own = load_file(Path(checkpoint, "model.safetensors")), self.model.stored_weights()
        if {name: tensor.shape for name, tensor in stored.items()} != {name: t.shape for name, t in own.items()}:
            raise InputError(f"{checkpoint} is a checkpoint of another model.")
        for name, tensor in own.items():
            tensor.copy_(stored[name])

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """There is none: data and dropout are seeded by the step."""
