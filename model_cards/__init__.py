"""Model cards, built from what runs recorded, and versioned publishing on the Hugging Face Hub."""

from typing import TYPE_CHECKING

from ..modeling_cocondenser.exports import on_first_use
from .lineage import CARD_OPTIONS, STARTING_MODEL, THIS_MODEL, Stage
from .terms import check_license

if TYPE_CHECKING:
    from .card import write_card
    from .publishing import Published, UploadError, push

_MODULES = {"Published": "publishing", "UploadError": "publishing", "push": "publishing", "write_card": "card"}

__all__ = ["CARD_OPTIONS", "STARTING_MODEL", "THIS_MODEL", "Stage", "check_license", *_MODULES]
__getattr__ = on_first_use(__name__, _MODULES)
