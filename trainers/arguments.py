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
from .limits import UNSUPPORTED, check_ranges, refuse_unsupported_values

REPLICATED = ("NO", "MULTI_CPU", "MULTI_GPU")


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
            self.bf16 = not self.use_cpu and not _wants_fp16(self) and gpu_has_bf16()
        if self.dataloader_num_workers is None:
            self.dataloader_num_workers = 0 if self.use_cpu else spare_workers()
        refuse_unsupported(self)
        check_ranges(vars(self))
        self.license = check_license(self.license)
        super().__post_init__()


def _wants_fp16(args: TrainingArguments) -> bool:
    return args.fp16 or os.environ.get("ACCELERATE_MIXED_PRECISION") == "fp16"


def refuse_unsupported(args: TrainingArguments) -> None:
    refuse_unsupported_values(vars(args))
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
    if args.device.type == "cpu" and _wants_fp16(args):
        raise InputError("fp16 needs a GPU; on a CPU use bf16.")
