"""The authors' released checkpoints, rewritten in this library's format."""

import os
from pathlib import Path
from typing import Any

from .. import modeling_cocondenser as modeling
from ..model_cards import CARD_OPTIONS, Stage, write_card
from ..modeling_cocondenser import InputError, Settings
from ..modeling_cocondenser.loading import find_file, read_tensors
from ..modeling_cocondenser.settings import override
from ..modeling_cocondenser.source import TEVATRON_SETTINGS
from .options import options_of, typed
from .output import open_run_folder
from .plans import LAYOUTS
from .training import connect_processes, weights_digest
from .usage import check_conversion


def convert(
    model: str | os.PathLike[str], output: str | os.PathLike[str], layout: str | None = None, **settings: Any
) -> dict[str, Any]:
    """Read a checkpoint in one of `LAYOUTS`, tensors only, and save it. Missing and unused tensors are logged."""
    check_conversion(settings)
    described = {name: typed(name, settings.pop(name), str) for name in CARD_OPTIONS if settings.get(name) is not None}
    layout = layout or detect_layout(model)
    if layout not in LAYOUTS:
        raise InputError(f"--layout {layout} is unknown; choose from {', '.join(LAYOUTS)}.")
    released = TEVATRON_SETTINGS if layout == "tevatron" else {"similarity": "dot", "temperature": 1.0}
    if find_file(model, "pooler_config.json"):
        released = {}  # that file says whether vectors are normalised
    with open_run_folder(output, connect_processes({})) as folder:
        converted = getattr(modeling, LAYOUTS[layout]).from_backbone(
            model, **override(released, options_of(Settings, settings))
        )
        result = {"layout": layout, "class": type(converted).__name__, "new_tensors": converted.settings.new_parameters}

        def save(staging: Path) -> None:
            converted.save_pretrained(staging)
            write_card(staging, Stage("convert", model, options={"layout": layout, **settings, **described}))

        if not folder.claim({"job": "convert", "layout": layout, "model": weights_digest(converted), **settings}):
            folder.finish(result, save)
    return {"output": str(Path(output)), **result}


def detect_layout(model: str | os.PathLike[str]) -> str:
    """By the tensors that are present; Condenser's head and CoT-MAE's decoder differ only in their file."""
    if find_file(model, "model.pt"):
        return "cocondenser" if read_tensors(model, "model.pt", ("co_target",)) else "condenser"
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if heads := read_tensors(model, filename, ("c_head.", "cls.", "lm_head.")):
            return "cotmae" if any(name.startswith("c_head.") for name in heads) else "condenser"
    return "tevatron"
