"""Whole jobs as plain functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adaptation import AdaptationResult, adapt
    from .cards import update_card
    from .conversion import convert
    from .demonstration import demo
    from .exporting import export_onnx
    from .finetuning import FinetuningResult, finetune
    from .mining import mine
    from .pretraining import pretrain
    from .protocol import run_protocol
    from .training import TrainingResult

# Imported on first use, so that a command can check its options without torch.
_MODULES = {
    "AdaptationResult": "adaptation",
    "FinetuningResult": "finetuning",
    "TrainingResult": "training",
    "adapt": "adaptation",
    "convert": "conversion",
    "demo": "demonstration",
    "export_onnx": "exporting",
    "finetune": "finetuning",
    "mine": "mining",
    "pretrain": "pretraining",
    "run_protocol": "protocol",
    "update_card": "cards",
}

__all__ = [
    "AdaptationResult",
    "FinetuningResult",
    "TrainingResult",
    "adapt",
    "convert",
    "demo",
    "export_onnx",
    "finetune",
    "mine",
    "pretrain",
    "run_protocol",
    "update_card",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
