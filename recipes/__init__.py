"""Whole jobs as plain functions."""

from typing import TYPE_CHECKING

from ..modeling_cocondenser.exports import on_first_use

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

__all__ = [*_MODULES]
__getattr__ = on_first_use(__name__, _MODULES)
