"""What there is to choose from, and the options that shape a whole job. Importing this loads no torch."""

from dataclasses import dataclass
from typing import Any

from ..modeling_cocondenser.errors import InputError
from ..trainers.limits import check_tuning_name

OBJECTIVES = {
    "condenser": "CondenserSampler",
    "cocondenser": "CoCondenserSampler",
    "cotmae": "CoTMAESampler",
    "ict": "InverseClozeSampler",
    "crop": "CropSampler",
    "retromae": "RetroMAESampler",
}
RANKERS = {
    "dense": "DenseRetriever",
    "twinbert": "TwinBertRanker",
    "colbert": "ColBertRanker",
    "monobert": "MonoBertRanker",
}
LAYOUTS = {
    "condenser": "CondenserForPretraining",
    "cocondenser": "CoCondenserForPretraining",
    "cotmae": "CoTMAEForPretraining",
    "tevatron": "DenseRetriever",
}
POOL, DEPTH = 30, 200  # of mining, as in the coCondenser paper
DEFAULT_MINUTES = 30.0  # of `adapt`


@dataclass(frozen=True)
class Plan:
    """The options that shape a whole job, and not one of its stages."""

    rounds: int = 1
    later_epochs: float | None = None  # replaces num_train_epochs in every stage after the first
    negative_pool: int = POOL  # kept for each query from BM25, and again from each round of mining
    mining_depth: int = DEPTH
    separate_pools: bool = False  # after mining, a query appears twice: with its old negatives, and with the new
    require_negatives: bool = False  # skip the rows that bring no negatives, and do not ask BM25 for some
    hold_out: bool = True
    keep_best: bool = True
    dev_documents: int = 6000

    def __post_init__(self) -> None:
        for name in ("rounds", "later_epochs", "negative_pool", "mining_depth", "dev_documents"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name}={value} must be above 0.")


@dataclass(frozen=True)
class Design:
    folds: int = 5
    seeds: int = 3
    epochs: int = 30
    later_epochs: int = 10  # of a hybrid's second module
    updates: int = 64  # in what the paper calls an epoch
    top_k: int = 100  # candidates per query
    backbone_learning_rate: float = 2e-5  # under full tuning

    def __post_init__(self) -> None:
        if self.folds < 3 or not min(vars(self).values()) > 0:
            raise InputError("The protocol needs at least 3 folds, and its other counts and rates above 0.")


def tunings_of(option: Any) -> list[str]:
    names = [str(name).strip() for name in (option if isinstance(option, list | tuple) else str(option).split(","))]
    if not 1 <= len(names) <= 2:
        raise InputError(f"--tuning takes one name, or two in order such as prefix,ss-lora; not {option!r}.")
    for name in names:
        check_tuning_name(name)
    return names
