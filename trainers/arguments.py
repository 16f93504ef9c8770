"""What the trainers add to `TrainingArguments`, and which of its options they cannot honour."""

import os
from dataclasses import dataclass, field

import torch
from accelerate import DistributedType
from transformers import TrainingArguments

from ..model_cards import check_license
from ..model_cards.publishing import MAIN, check_destination
from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.kernels import gpu_has_bf16
from .feeding import spare_workers

REPLICATED = ("NO", "MULTI_CPU", "MULTI_GPU")
UNSUPPORTED = {
    "fsdp": "the gradient cache needs whole weights on each process",
    "deepspeed": "the gradient cache needs whole weights on each process",
    "parallelism_config": "the gradient cache needs whole weights on each process",
    "auto_find_batch_size": "any batch size fits, because the gradient cache cuts it into chunks",
    "torch_compile_mode": "chunks change shape at every step, which rules out CUDA graphs and tuning by shape",
    "use_liger_kernel": "layers are run through their stock submodules",
    "neftune_noise_alpha": "the objectives do not add noise to embeddings",
    "label_smoothing_factor": "the objectives do not smooth their labels",
    "enable_jit_checkpoint": "a signal already saves a checkpoint",
    "save_only_model": "a checkpoint without its optimiser cannot be resumed",
}


@dataclass
class CachedTrainingArguments(TrainingArguments):
    batch_size: int | None = field(
        default=None, metadata={"help": "Examples per update over all processes; replaces the per-device size."}
    )
    max_minutes: float | None = field(default=None, metadata={"help": "A time limit that the schedule fits itself to."})
    save_minutes: float = field(default=15.0, metadata={"help": "The longest time between checkpoints."})
    memory_gb: float | None = field(
        default=None, metadata={"help": "Memory for activations, per process. Default: half of what is free."}
    )
    chunk_tokens: int | None = field(default=None, metadata={"help": "Tokens per chunk. Default: to suit the memory."})
    head_warmup: float = field(
        default=0.05, metadata={"help": "The share of the run (or, from 1, the steps) in which only new heads train."}
    )
    embedding_rate_factor: float = field(
        default=1.0, metadata={"help": "The word embeddings' learning rate, as a multiple of the others'."}
    )
    head_learning_rate: float | None = field(
        default=None, metadata={"help": "The rate of a ranker's head. Default: the learning rate."}
    )
    dropout: float | None = field(default=None, metadata={"help": "Replaces the model's dropout rates in this run."})

    hub_version: str | None = field(default=None, metadata={"help": "The tag of the pushed model, such as v1.0.0."})
    license: str | None = field(default=None, metadata={"help": "The weights' licence, for the card. None is assumed."})
    data_name: str | None = field(default=None, metadata={"help": "The training data's name, for the card."})
    data_terms: str | None = field(default=None, metadata={"help": "The training data's terms of use, for the card."})

    bf16: bool | None = field(default=None, metadata={"help": "Mixed precision. Default: on GPUs that have bf16."})
    dataloader_num_workers: int | None = field(
        default=None, metadata={"help": "Processes that prepare batches ahead. Default: up to 4 on a GPU, else none."}
    )
    logging_steps: float = 10
    logging_first_step: bool = True
    save_total_limit: int | None = 2

    def __post_init__(self) -> None:
        # Without this, a launcher's CPU processes would each train alone.
        self.use_cpu: bool = self.use_cpu or not torch.accelerator.is_available()
        if self.bf16 is None:
            wants_fp16 = self.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"
            self.bf16 = not self.use_cpu and not wants_fp16 and gpu_has_bf16()
        if self.dataloader_num_workers is None:
            self.dataloader_num_workers = 0 if self.use_cpu else spare_workers()
        refuse_unsupported(self)
        for name in ("batch_size", "max_minutes", "save_minutes", "chunk_tokens", "learning_rate", "num_train_epochs"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name}={value} must be above 0.")
        for name in ("memory_gb", "head_warmup", "embedding_rate_factor", "head_learning_rate", "seed"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise InputError(f"{name}={value} must not be negative.")
        if self.dropout is not None and not 0 <= self.dropout < 1:
            raise InputError(f"dropout={self.dropout} must be at least 0 and below 1.")
        if self.max_steps == 0 or self.max_steps < -1:
            raise InputError(f"max_steps={self.max_steps} must be at least 1.")
        self.license = check_license(self.license)
        super().__post_init__()


def refuse_unsupported(args: TrainingArguments) -> None:
    for name, reason in UNSUPPORTED.items():
        if getattr(args, name, None):
            raise InputError(f"{name} is not supported: {reason}.")
    if args.torch_compile_backend not in (None, "inductor"):
        raise InputError(f"torch_compile_backend={args.torch_compile_backend} is not supported; leave it out.")
    if args.push_to_hub:
        if not args.hub_model_id:
            raise InputError("--push-to-hub needs --hub-model-id OWNER/NAME.")
        check_destination(args.hub_model_id, getattr(args, "hub_version", None), args.hub_revision or MAIN)
    for launcher in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{launcher}", "").lower() == "true":
            raise InputError(
                f"{launcher} is not supported: {UNSUPPORTED['fsdp']}. Use a config from examples/accelerate."
            )


def refuse_inexact_setup(args: TrainingArguments, distributed_type: DistributedType) -> None:
    if distributed_type.value not in REPLICATED:
        raise InputError(f"{distributed_type.value} is not supported; use one process, several GPUs or several CPUs.")
    if int(os.environ.get("WORLD_SIZE", 1)) != args.world_size:
        raise InputError("Several processes were launched, but they are not connected; on CPUs, set use_cpu=True.")
    if args.device.type == "cpu" and (args.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"):
        raise InputError("fp16 needs a GPU; on a CPU use bf16.")
