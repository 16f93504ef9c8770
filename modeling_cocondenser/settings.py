"""What a model remembers about itself, stored under the key `cocondenser` of `config.json`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args

from .errors import InputError

PRECISIONS = ("fp32", "bf16", "int8")  # of inference
FORMAT_VERSION = 1


@dataclass
class Settings:
    format_version: int = FORMAT_VERSION

    pooling: Literal["cls", "mean"] = "cls"
    similarity: Literal["cosine", "dot"] = "cosine"
    # Whether `encode_*` return unit vectors. It differs from `similarity` only in those
    # sentence-transformers models that score by cosine and return raw vectors.
    normalize: bool = True
    temperature: float = 0.05
    query_max_length: int = 64
    passage_max_length: int = 256
    query_prompt: str = ""
    passage_prompt: str = ""
    # "[SEP]" stands for the tokenizer's separator, which then follows even an empty title.
    title_separator: str = " "

    # Fine-tuning only.
    loss: Literal["contrastive", "triplet", "distill"] = "contrastive"
    contrastive_weight: float = 0.2  # of the contrastive term that accompanies distillation

    # monoBERT and TwinBERT read this many pieces of a document, in windows; 0 reads one window.
    document_max_length: int = 0
    score_prompt: bool = False  # whether ColBERT matches a learned prompt's positions like tokens

    # Pre-training only.
    head_layers: int | None = None
    skip_from: int | None = None
    encoder_mlm: bool = True
    mlm_weight: float = 1.0
    decoder_weight: float = 1.0
    # Parameters that no checkpoint supplied; trainers warm them up before the rest moves.
    new_parameters: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name, choices in ((setting.name, get_args(setting.type)) for setting in fields(self)):
            if name in ("pooling", "similarity", "loss") and getattr(self, name) not in choices:
                raise InputError(f"{name}={getattr(self, name)!r} is not supported; choose {' or '.join(choices)}.")
        if not self.temperature > 0:
            raise InputError(f"temperature={self.temperature} must be above 0.")
        if min(self.query_max_length, self.passage_max_length) < 4:
            raise InputError("A maximum length must be at least 4 tokens.")
        if min(self.document_max_length, self.contrastive_weight) < 0:
            raise InputError("document_max_length and contrastive_weight must not be negative.")
        if self.head_layers is not None and self.head_layers < 1:
            raise InputError(f"head_layers={self.head_layers} must be at least 1.")

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Settings":
        if stored.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise InputError(
                f"This model has format version {stored['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade cocondenser."
            )
        known = [setting.name for setting in fields(cls)]
        if unknown := sorted(set(stored) - set(known)):
            raise InputError(f"Unknown model setting {unknown[0]!r}; the settings are {', '.join(known)}.")
        if "similarity" in stored:
            stored = {"normalize": stored["similarity"] == "cosine", **stored}
        return cls(**stored)

    @property
    def unit_scores(self) -> bool:
        """Whether scores are taken between vectors of unit length."""
        return self.normalize or self.similarity == "cosine"


def override(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """`settings` with `overrides` applied. A new similarity brings its own normalisation."""
    kept = {name: value for name, value in settings.items() if name != "normalize" or "similarity" not in overrides}
    Settings.from_dict(kept | overrides)
    return kept | overrides
