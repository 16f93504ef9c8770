"""What the recipes share: a run's processes, arguments, identity and result."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..corpora import Columns
from ..corpora.columns import FLAGGED_ROLES
from ..model_cards import CARD_OPTIONS
from ..modeling_cocondenser.errors import InputError
from ..retrieval.processes import process_state
from ..trainers import CachedTrainingArguments
from ..trainers.digests import tensor_digest
from ..trainers.hub import push_final_model
from ..trainers.processes import Processes
from .options import options_of
from .output import RunFolder

# Options that say how a run is carried out, and not what it learns. They may change when it is resumed.
OPERATIONAL = (
    *("save_", "logging_", "log_", "eval_", "dataloader_", "ddp_", "report_to", "run_name", "disable_tqdm"),
    *("memory_gb", "chunk_tokens", "use_cpu", "torch_compile", "activation_checkpointing", "gradient_checkpointing"),
    *("push_to_hub", "hub_", *CARD_OPTIONS),
)


@dataclass
class TrainingResult:
    output: str
    steps: int
    minutes: float
    before: dict[str, float]  # on held-out data, where there is any
    after: dict[str, float]
    counts: dict[str, int]
    pushed_to: str | None = None  # the model's address on the Hub


def connect_processes(options: Mapping[str, Any]) -> Processes:
    return Processes(process_state(bool(options_of(CachedTrainingArguments, options).get("use_cpu"))).device)


def training_arguments(output: Path, options: Mapping[str, Any]) -> CachedTrainingArguments:
    try:
        arguments = CachedTrainingArguments(output_dir=str(output), **options_of(CachedTrainingArguments, options))
    except (TypeError, ValueError) as error:
        raise InputError(str(error)) from error
    if arguments.report_to:
        from transformers.integrations import get_available_reporting_integrations

        installed = get_available_reporting_integrations()
        if absent := set(arguments.report_to) - {*installed, "azure_ml", "flyte"}:  # it may leave these two out
            others = f", or choose from {', '.join(installed)}" if installed else ""
            raise InputError(f"--report-to {min(absent)} is not installed; install that package{others}.")
    return arguments


def weights_digest(model: Any) -> str:
    saved = model.state_dict().keys()
    tables = [(name, buffer) for name, buffer in model.named_buffers() if name in saved]
    named = [*model.named_parameters(), *tables]
    return tensor_digest(weight for name, weight in named if name not in model.settings.new_parameters)


def run_identity(job: str, model: Any, data_fingerprint: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides the result, with no path or token in it."""
    arguments = options_of(CachedTrainingArguments, options)
    learning = {name: value for name, value in arguments.items() if not name.startswith(OPERATIONAL)}
    settings = {name: value for name, value in asdict(model.settings).items() if name != "new_parameters"}
    return {"job": job, "model": weights_digest(model), "data": data_fingerprint, **settings, **learning}


def column_options(columns: Columns | None) -> dict[str, Any]:
    """`columns` as the command line's options, for a card's command."""
    given = {name: value for name, value in asdict(columns or Columns()).items() if value is not None}
    if given.get("group_by_title") is False:
        given["no_group_by_title"] = not given.pop("group_by_title")
    return {f"{name}_column" if name in FLAGGED_ROLES else name: value for name, value in given.items()}


def push_run(folder: RunFolder, args: CachedTrainingArguments) -> str | None:
    """Push a finished run's model if `args` ask for that. Returns its address; a failure is only logged."""
    return push_final_model(folder.path, args) if args.push_to_hub and folder.processes.rank == 0 else None
