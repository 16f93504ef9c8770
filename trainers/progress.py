"""A progress bar and log lines on standard error, for runs limited by steps or by time."""

import logging
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm
from transformers import TrainerCallback

logger = logging.getLogger(__name__)


class ProgressReport(TrainerCallback):
    def __init__(self, progress: Callable[[int], float]) -> None:
        self.progress = progress
        self.bar: Any = None
        self.losses = ""
        self.reported_tenths = -1

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = tqdm(
            desc="Training",
            total=1000,
            initial=int(1000 * self.progress(state.global_step)),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            mininterval=1,
            disable=args.disable_tqdm or not state.is_world_process_zero,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._show_step(state)
        self.bar.update(int(1000 * self.progress(state.global_step)) - self.bar.n)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        """Every evaluation gets a line, and the losses get one in each tenth of the run."""
        shown = {name: value for name, value in logs.items() if name.startswith("eval_")}
        if "loss" in logs:
            self.losses = f", loss {logs['loss']:.3f}"
            self._show_step(state)  # a step is logged after it has ended
            if (tenths := int(10 * self.progress(state.global_step))) > self.reported_tenths:
                self.reported_tenths = tenths
                shown = {name: value for name, value in logs.items() if name.endswith("loss")}
        if shown and state.is_world_process_zero:
            with tqdm.external_write_mode():
                logger.info("Step %d: %s", state.global_step, ", ".join(f"{k} {v:.3f}" for k, v in shown.items()))

    def _show_step(self, state: Any) -> None:
        if self.bar is not None:
            self.bar.set_postfix_str(f"step {state.global_step}{self.losses}", refresh=False)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
