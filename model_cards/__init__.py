"""Model cards, built from what runs recorded, and versioned publishing on the Hugging Face Hub."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .lineage import CARD_OPTIONS, STARTING_MODEL, THIS_MODEL, Stage
from .terms import check_license

if TYPE_CHECKING:
    from .card import write_card
    from .publishing import Published, UploadError, push

# Imported on first use, so that a command can check its options without the Hub's client.
_MODULES = {"Published": "publishing", "UploadError": "publishing", "push": "publishing", "write_card": "card"}

__all__ = [
    "CARD_OPTIONS",
    "STARTING_MODEL",
    "THIS_MODEL",
    "Published",
    "Stage",
    "UploadError",
    "check_license",
    "push",
    "write_card",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
