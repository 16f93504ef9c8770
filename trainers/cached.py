"""The training step shared by every objective: the gradient cache inside `transformers.Trainer`."""

import gc
import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from transformers import TrainingArguments

from ..corpora.sampling import BatchPlan, TrainingData
from ..modeling_cocondenser.base import Batch
from ..modeling_cocondenser.errors import InputError
from .feeding import Feed, NumberedBatches
from .gradient_cache import GradientCache, MemoryExhausted
from .resumable import ResumableTrainer, own_arguments
from .schedule import NO_STEP_LIMIT

logger = logging.getLogger(__name__)

NONFINITE_PATIENCE = 5  # updates in a row
EVALUATION_BATCH = 32


class CachedTrainer(ResumableTrainer):
    def __init__(self, model: Any, args: TrainingArguments | None, data: TrainingData, **kwargs: Any) -> None:
        args = own_arguments(args)
        accumulation = args.gradient_accumulation_steps
        batch_size = args.batch_size or args.per_device_train_batch_size * args.world_size * accumulation
        self.data = data
        self.plan = BatchPlan(batch_size, args.seed, accumulation, args.process_index, args.world_size)
        self.is_contrastive = bool(getattr(model, "batch_label_names", ()))
        self.plan.check(data.size, needs_neighbours=self.is_contrastive and not data.hard_negatives)
        if args.max_steps <= 0 and args.max_minutes:
            args.max_steps = NO_STEP_LIMIT
        elif args.max_steps <= 0:
            if data.size is None:
                raise InputError("A stream has no length; give --max-steps or --max-minutes.")
            args.max_steps = math.ceil(args.num_train_epochs * self.plan.steps_per_epoch(data.size))
        # Accelerate would compile `forward`, which the cache never calls.
        self.compiles, args.torch_compile, args.torch_compile_backend = args.torch_compile, False, None
        super().__init__(model, args, train_dataset=NumberedBatches(data, self.plan), **kwargs)
        self._feed = Feed(self)
        self._unlogged: list[dict[str, float]] = []

    def get_train_dataloader(self) -> Any:
        return self._feed

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return min(self.plan.batch_size, self.data.size or self.plan.batch_size)

    def _wrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """Any holder keeps Accelerate from adding DDP, whose hooks would reduce one chunk's gradient alone."""
        return torch.nn.ModuleList([self.model])

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            try:
                optimizer = super().create_optimizer(*args, **kwargs)
            except ImportError as error:
                raise InputError(f"--optim {self.args.optim.value}: {' '.join(str(error).split())}") from error
            for parameters, rate in self._own_rates():
                ids = set(map(id, parameters))
                for group in list(optimizer.param_groups):
                    if moved := [parameter for parameter in group["params"] if id(parameter) in ids]:
                        group["params"] = [parameter for parameter in group["params"] if id(parameter) not in ids]
                        optimizer.add_param_group(group | {"params": moved, "lr": rate})
        return self.optimizer

    def _own_rates(self) -> list[tuple[list[torch.nn.Parameter], float]]:
        """The parameters whose learning rate is not the common one."""
        factor, kind = self.args.embedding_rate_factor, type(self.model.encoder)
        words = [module.get_input_embeddings().weight for module in self.model.modules() if type(module) is kind]
        return [] if factor == 1 else [(words, self.args.learning_rate * factor)]

    def train(self, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        self._trainable = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        rates = {module: module.p for module in self.model.modules() if isinstance(module, torch.nn.Dropout)}
        for module in rates if self.args.dropout is not None else ():
            module.p = self.args.dropout
        norms = [module for module in self.model.modules() if self.compiles and type(module) is torch.nn.LayerNorm]
        for norm in norms:
            vars(norm)["is_compiled"] = True
        try:
            return super().train(resume_from_checkpoint, **kwargs)
        finally:
            self._feed.close()
            for norm in norms:
                del norm.is_compiled
            for module, rate in rates.items():
                module.p = rate
            self._freeze_backbone(False)

    def _begin(self) -> None:
        super()._begin()
        self._passes: list[Batch] = []
        self.cache = GradientCache(
            self.model,
            self.schedule.state.chunk_tokens,
            self.memory_bytes,
            self.accelerator.autocast,
            lambda: self.signals.received is not None,
        )
        if not self.is_world_process_zero():
            return
        batch_size = self.get_total_train_batch_size(self.args)
        if batch_size < self.plan.batch_size:
            logger.warning("There are only %d examples, so each update takes them all.", batch_size)
        negatives = self.data.negatives(batch_size // self.plan.accumulation)
        detail = f", up to {negatives} negatives for each" if self.is_contrastive else ""
        place = f" on {self.plan.processes} processes" if self.plan.processes > 1 else ""
        place += "" if (precision := self.accelerator.mixed_precision) == "no" else f" in {precision}"
        logger.info(
            "%d examples per update%s%s; chunks of %d tokens.", batch_size, place, detail, self.cache.chunk_tokens
        )

    def _freeze_backbone(self, frozen: bool) -> None:
        new = set(self.schedule.state.new_parameters)
        for name, parameter in self._trainable.items():
            parameter.requires_grad_(not frozen or name in new)

    def get_batch_samples(self, epoch_iterator: Iterator[Batch], num_batches: int, device: Any) -> tuple[list, None]:
        step = self.state.global_step
        if not self.schedule.finished(step):
            batches = list(islice(epoch_iterator, num_batches))
            if self.data.size or not self.processes.any(len(batches) < num_batches):
                return batches, None
            if step == 0:
                raise InputError("The stream ended before it filled one batch; lower --batch-size.")
            logger.warning("The stream ended after step %d, before the run's limit.", step)
        self.control.should_training_stop = True
        return [], None

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> torch.Tensor:
        """An update's passes run together, at its last one, so that all can be repeated in less memory."""
        self._passes.append(inputs)
        if len(self._passes) < self.plan.accumulation:
            return torch.zeros((), device=self.args.device)
        started, passes, self._passes = self._clock(), self._passes, []
        self.model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        frozen = self.schedule.warms_heads(self.state.global_step)
        self._freeze_backbone(frozen)
        self.model.settings.new_parameters = self.schedule.state.new_parameters if frozen else []
        while (terms := self._backward(passes, contrastive=not frozen)) is None:
            self._use_less_memory()
        return torch.full((), self._finish_update(terms, started), device=self.args.device)

    def _backward(self, passes: list[Batch], contrastive: bool) -> dict[str, torch.Tensor] | None:
        """This process's part of each loss term, or None if some process ran out of memory."""
        scaler = self.accelerator.scaler
        terms: dict[str, torch.Tensor] = {}
        scale = 1.0 if scaler is None else scaler.scale(torch.ones((), device=self.args.device))
        for number, batch in enumerate(passes):
            seed = (self.args.seed, self.state.global_step, number)
            try:
                found = self.cache.backward(batch, seed, scale / len(passes), contrastive)
            except MemoryExhausted:
                return None
            terms |= {name: terms.get(name, 0) + term / len(passes) for name, term in found.items()}
        return terms

    def _use_less_memory(self) -> None:
        self.model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        if not self.cache.shrink():
            raise InputError(
                f"The device runs out of memory even with chunks of {self.cache.chunk_tokens} tokens. "
                "Free some, or use --gradient-checkpointing, a lower --max-length or a smaller model."
            )
        self.schedule.state.chunk_tokens = self.cache.chunk_tokens
        if self.is_world_process_zero():
            sizes = (self.cache.memory_bytes / 2**30, self.cache.chunk_tokens)
            logger.warning("Out of memory; repeating the step with %.1f GB of graphs and chunks of %d tokens.", *sizes)

    def _finish_update(self, own_terms: dict[str, torch.Tensor], started: float) -> float:
        """Sum gradients and losses over the processes, agree on the time, and pass over a non-finite update."""
        self.processes.sum_gradients(self.model.parameters())
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        # The update's one wait for the device, once all of its passes are queued.
        norm, *values = torch.stack([torch.nn.utils.get_total_norm(gradients), *own_terms.values()]).tolist()
        now = self._clock()
        shared = self.processes.share([now, now - started, *values])
        self.schedule.state.seconds, self.schedule.state.step_seconds = shared[0, :2].tolist()
        terms = dict(zip(own_terms, shared[:, 2:].sum(axis=0).tolist(), strict=True))
        loss = sum(self.model.loss_weight(name) * term for name, term in terms.items())

        is_scaled = self.accelerator.scaler is not None  # a loss scaler passes over bad gradients itself
        if math.isfinite(loss) and (is_scaled or math.isfinite(norm)):
            self.nonfinite_steps = 0
            self._unlogged.append(terms)
            return loss
        self.nonfinite_steps += 1
        step = self.state.global_step + 1
        if self.nonfinite_steps >= NONFINITE_PATIENCE or self.schedule.finished(step):
            raise InputError(
                f"The loss or its gradient is not finite at step {step}, so the run stops without saving. "
                "Lower --learning-rate, or use bf16 in place of fp16."
            )
        logger.warning("Step %d is passed over: its loss or gradient is not finite.", step)
        if not is_scaled:
            self.model.zero_grad()
        return math.nan

    def _end_step(self) -> None:
        super()._end_step()
        if self.data.size:
            steps = self.plan.steps_per_epoch(self.data.size)
            self.state.epoch = self.state.global_step / steps
            if self.state.global_step % steps == 0:  # to the stock loop, the whole run is one epoch
                self.control.should_log |= self.args.logging_strategy == "epoch"
                self.control.should_evaluate |= self.args.eval_strategy == "epoch"
                self.control.should_save |= self.args.save_strategy == "epoch"

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            for name in dict.fromkeys(name for terms in self._unlogged for name in terms):
                values = [terms[name] for terms in self._unlogged if name in terms]
                logs[name] = sum(values) / len(values)
            self._unlogged.clear()
        super().log(logs, start_time)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> dict:
        """Each loss term on the held-out data, without dropout. Every process computes the same figures."""
        data = self.eval_dataset if eval_dataset is None else self._evaluation_data(eval_dataset)
        if data is None:
            raise InputError("There is nothing to evaluate on; pass eval_dataset.")
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad(), self.accelerator.autocast():
            metrics = {f"{metric_key_prefix}_{name}": value for name, value in self._measure(data).items()}
        self.model.train(was_training)
        loss_is_due = self.control.should_log  # `log` clears this
        self.log(metrics)
        self.control.should_log = loss_is_due
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _evaluation_data(self, given: Any) -> Any:
        return given

    def _measure(self, data: Any, max_batches: int | None = None) -> dict[str, float]:
        plan = replace(self.plan, batch_size=EVALUATION_BATCH, accumulation=1, rank=0, processes=1)
        numbers = range(plan.steps_per_epoch(data.size))[:max_batches]
        totals: Counter[str] = Counter()
        for batch in data.batches(plan, numbers):
            terms, _ = self.model.plain_losses(batch, self.schedule.state.chunk_tokens)
            totals.update({name: float(term) / len(numbers) for name, term in terms.items()})  # type: ignore[arg-type]
        return dict(totals)
