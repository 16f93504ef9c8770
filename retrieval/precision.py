"""Inference in bf16 or int8, used only once a sample has shown it to agree with fp32."""

from __future__ import annotations

import copy
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..corpora import Document
from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.settings import PRECISIONS

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 16
FEWEST_SAMPLES = 4
LARGEST_ERROR = 0.15  # as a share of how much the sample's outputs differ from each other


def with_precision(
    model: Any, precision: str | None, passages: Sequence[str], queries: Sequence[str] | None = None
) -> Any:
    """A copy of `model` for inference in "bf16" or "int8", or `model` itself if that would change its results.

    It is judged on a sample of `passages`: by their vectors or, given a query for each, by their scores.
    None asks for bf16 on a GPU that has it, and for fp32 elsewhere.
    """
    from ..modeling_cocondenser.kernels import gpu_has_bf16
    from ..modeling_cocondenser.text import listed

    check_precision(precision)
    if precision is None:
        is_on_gpu = gpu_has_bf16() and hasattr(model, "precision") and _device_of(model).type == "cuda"
        precision = "bf16" if is_on_gpu and len(passages) >= SAMPLE_SIZE else "fp32"
    if precision == "fp32":
        return model
    if precision == "int8" and not _runs_int8(model):
        raise InputError("int8 runs on x86 CPUs only. Leave --precision out, or hide the GPU: CUDA_VISIBLE_DEVICES=.")
    if queries is None and not hasattr(model, "encode_tokens"):
        raise InputError(f"A {type(model).__name__} is judged by its scores, so give a query for each passage.")
    if queries is not None and len(queries) != len(passages):
        raise InputError(f"There are {len(queries)} queries for {len(passages)} passages; give one for each.")
    rows = list(dict.fromkeys(zip(passages if queries is None else listed(queries), listed(passages), strict=True)))
    if len(rows) < FEWEST_SAMPLES:
        logger.warning(f"{len(rows)} distinct texts are too few to check {precision} on, so fp32 is used.")
        return model

    places = np.linspace(0, len(rows) - 1, min(SAMPLE_SIZE, len(rows)), dtype=int)
    asked, sample = zip(*(rows[place] for place in places), strict=True)
    candidate = lowered(model, precision)
    exact, found = (
        own.encode_passages(sample) if queries is None else own.score(asked, sample) for own in (model, candidate)
    )
    error = float((found - exact).norm() / (exact - exact.mean(dim=0)).norm())
    if error <= LARGEST_ERROR:
        return candidate
    logger.warning(
        f"In {precision}, this model's outputs move by {error:.0%} of their spread, where {LARGEST_ERROR:.0%} "
        "is allowed. fp32 is used instead."
    )
    return model


def check_precision(precision: str | None, model: Any = None) -> None:
    if precision and model == "bm25":
        raise InputError("--precision is that of a dense model, and bm25 has none; leave it out.")
    if precision not in (None, *PRECISIONS):
        raise InputError(f"There is no precision {precision!r}. Choose from {', '.join(PRECISIONS)}.")


def texts_of(documents: Sequence[Document]) -> list[str]:
    return [f"{document.title} {document.text}" for document in documents]


def _device_of(model: Any) -> Any:
    return next(model.parameters()).device


def precision_of(model: Any) -> str:
    return getattr(model, "precision", "fp32")


def lowered(model: Any, precision: str) -> Any:
    """Unchecked. The copy saves its weights in fp32. In bf16 it shares them with the model."""
    from .quantisation import quantise_layers

    if precision in ("fp32", precision_of(model)) or (precision == "int8" and not _runs_int8(model)):
        return model
    if getattr(model, "tuning", None):
        model = model.tuning.merged(model)
    shared = [model.tokenizer, *([*model.parameters(), *model.buffers()] if precision == "bf16" else [])]
    own = copy.deepcopy(model, {id(part): part for part in shared}).eval()
    own.precision = precision
    if precision == "int8":
        quantise_layers(own)
    return own


def _runs_int8(model: Any) -> bool:
    import torch

    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return _device_of(model).type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()
