"""A checkpoint under lightweight tuning: only what was trained, and which base model it belongs on."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from .. import modeling_cocondenser as modeling
from ..modeling_cocondenser.errors import InputError
from .digests import tensor_digest
from .tuning import tune

FORMAT_VERSION = 1
# Not at the folder's root, so that no loader takes them for a whole model.
WEIGHTS, RECORD = "tuning/trained.safetensors", "tuning/tuning.json"


def _trained(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


def _frozen_digest(model: Any) -> str:
    return tensor_digest(weight.float() for weight in model.parameters() if not weight.requires_grad)


def save_tuned(model: Any, folder: Path) -> None:
    weights, base = _trained(model), model.name_or_path
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError("The weights are no longer finite, so they are not saved; lower --learning-rate.")
    record = {
        "format_version": FORMAT_VERSION,
        "base_model": None if os.path.exists(base) else base,  # a local path is never stored
        "base_revision": model.revision,
        "base_digest": _frozen_digest(model),
        "class": "DenseRetriever" if isinstance(model, modeling.DenseRetriever) else type(model).__name__,
        "settings": asdict(model.settings),
        "tuning": model.tuning.name,
        "options": asdict(model.tuning.options),
    }
    (folder / RECORD).parent.mkdir(parents=True, exist_ok=True)
    (folder / RECORD).write_text(json.dumps(record, indent=2))
    save_file(weights, folder / WEIGHTS)


def _read_record(folder: Path) -> dict[str, Any]:
    if not (folder / RECORD).is_file():
        raise InputError(f"{folder} is not a checkpoint of lightweight tuning: it has no {RECORD}.")
    record = json.loads((folder / RECORD).read_bytes())
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {record['format_version']}; upgrade cocondenser.")
    return record


def restore_tuned(model: Any, folder: Path) -> None:
    """Copy a checkpoint's weights into a model that `tune` prepared in the same way."""
    record, stored, own = _read_record(folder), load_file(folder / WEIGHTS), _trained(model)
    if record["base_digest"] != _frozen_digest(model):
        raise InputError(f"{folder} was trained on another base model, or with another --tuning.")
    if {name: weight.shape for name, weight in stored.items()} != {name: w.shape for name, w in own.items()}:
        raise InputError(f"{folder} was trained with other options: {record['tuning']}, {record['options']}.")
    for name, weight in own.items():
        weight.copy_(stored[name])


def load_tuned(checkpoint: str | os.PathLike[str], base: str | os.PathLike[str] | None = None) -> Any:
    """The standalone model that a checkpoint and its base make. A base that was a local folder must be named."""
    record = _read_record(Path(checkpoint))
    if base is None and record["base_model"] is None:
        raise InputError(f"{checkpoint} was trained on a local model; pass that folder as `base`.")
    source = {"name": base} if base else {"name": record["base_model"], "revision": record["base_revision"]}
    model = getattr(modeling, record["class"]).from_backbone(**source, **record["settings"])
    model = tune(model, record["tuning"], **record["options"])
    restore_tuned(model, Path(checkpoint))
    return model.tuning.merged(model)
