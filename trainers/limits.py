"""Which training options are refused by their values alone. Importing this loads no torch."""

from collections.abc import Mapping
from typing import Any

from ..modeling_cocondenser.errors import InputError

TUNINGS = ("full", "prompt", "prefix", "lora", "lora-dense", "ss-prefix", "ss-lora", "query-only")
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


def check_tuning_name(name: str) -> None:
    if name not in TUNINGS:
        raise InputError(f"--tuning {name} is unknown; choose one or two of {', '.join(TUNINGS)}.")


def refuse_unsupported_values(options: Mapping[str, Any]) -> None:
    for name, reason in UNSUPPORTED.items():
        if options.get(name):
            raise InputError(f"{name} is not supported: {reason}.")
    if (backend := options.get("torch_compile_backend")) not in (None, "inductor"):
        raise InputError(f"torch_compile_backend={backend} is not supported; leave it out.")


def check_ranges(options: Mapping[str, Any]) -> None:
    for name in ("batch_size", "max_minutes", "save_minutes", "chunk_tokens", "learning_rate", "num_train_epochs"):
        if (value := options.get(name)) is not None and not value > 0:
            raise InputError(f"{name}={value} must be above 0.")
    for name in ("memory_gb", "head_warmup", "embedding_rate_factor", "head_learning_rate", "seed"):
        if (value := options.get(name)) is not None and not value >= 0:
            raise InputError(f"{name}={value} must not be negative.")
    if (dropout := options.get("dropout")) is not None and not 0 <= dropout < 1:
        raise InputError(f"dropout={dropout} must be at least 0 and below 1.")
    if (steps := options.get("max_steps", -1)) == 0 or steps < -1:
        raise InputError(f"max_steps={steps} must be at least 1.")
