"""Models, losses and text formatting. The files are copied beside the weights as Hub remote code."""

from typing import TYPE_CHECKING

from .errors import InputError
from .exports import on_first_use
from .settings import Settings

if TYPE_CHECKING:
    from .modeling_adapted import AdaptedRetriever
    from .modeling_colbert import ColBertRanker
    from .modeling_condenser import CoCondenserForPretraining, CondenserForPretraining
    from .modeling_cotmae import CoTMAEForPretraining
    from .modeling_monobert import MonoBertRanker
    from .modeling_retriever import DenseRetriever
    from .modeling_retromae import RetroMAEForPretraining
    from .modeling_towers import TowerRetriever
    from .modeling_twinbert import TwinBertRanker

_MODULES = {
    "AdaptedRetriever": "modeling_adapted",
    "CoCondenserForPretraining": "modeling_condenser",
    "CoTMAEForPretraining": "modeling_cotmae",
    "ColBertRanker": "modeling_colbert",
    "CondenserForPretraining": "modeling_condenser",
    "DenseRetriever": "modeling_retriever",
    "MonoBertRanker": "modeling_monobert",
    "RetroMAEForPretraining": "modeling_retromae",
    "TowerRetriever": "modeling_towers",
    "TwinBertRanker": "modeling_twinbert",
}

__version__ = "0.2.0"
__all__ = ["InputError", "Settings", *_MODULES]
__getattr__ = on_first_use(__name__, _MODULES)
