"""`transformers.Trainer` subclasses on one exact gradient cache."""

from typing import TYPE_CHECKING

from ..modeling_cocondenser.exports import on_first_use

if TYPE_CHECKING:
    from .arguments import CachedTrainingArguments
    from .development import Development
    from .evaluation_callback import RetrievalEvaluationCallback
    from .gradient_cache import GradientCache
    from .pretraining import PretrainingTrainer
    from .retriever import RetrieverTrainer
    from .tuned_files import load_tuned
    from .tuning import tune

_MODULES = {
    "CachedTrainingArguments": "arguments",
    "Development": "development",
    "GradientCache": "gradient_cache",
    "PretrainingTrainer": "pretraining",
    "RetrievalEvaluationCallback": "evaluation_callback",
    "RetrieverTrainer": "retriever",
    "load_tuned": "tuned_files",
    "tune": "tuning",
}

__all__ = [*_MODULES]
__getattr__ = on_first_use(__name__, _MODULES)
