"""The rest of a layer's arithmetic, in its quickest form for each device: precision, dropout, norms and attention."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which builds a plan for each new shape, and nearly every block has one.
SHAPE_FREE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def gpu_has_bf16() -> bool:
    """Asked of the last GPU alone, by its properties, so that no process takes memory on another's."""
    return torch.cuda.is_available() and torch.cuda.get_device_properties(torch.cuda.device_count() - 1).major >= 8


def inference_autocast(device: torch.device, precision: str) -> AbstractContextManager:
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


def shared_input(inputs: torch.Tensor) -> torch.Tensor:
    """In the precision of autocast's products, so that those that read it make and keep one copy between them."""
    device = inputs.device.type
    is_cast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and inputs.dtype == torch.float32
    return inputs.to(torch.get_autocast_dtype(device)) if is_cast else inputs


class _ScaleByMask(torch.autograd.Function):
    """Keeps one byte per element for the backward pass, where a plain product would keep four."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, mask: torch.Tensor, scale: float) -> torch.Tensor:
        ctx.save_for_backward(mask)
        ctx.scale = scale
        return mask.to(inputs.dtype).mul_(inputs).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return ctx.saved_tensors[0].to(gradient.dtype).mul_(gradient).mul_(ctx.scale), None, None


def _draw_mask(inputs: torch.Tensor, rate: float) -> tuple[torch.Tensor, float]:
    """Which elements are kept, and their scale. On a CPU the mask comes from bulk random bits, 16 per element.

    The bits are seeded from torch's generator, so whatever replays torch's dropout replays this too.
    """
    if inputs.device.type != "cpu":
        return torch.empty_like(inputs, dtype=torch.uint8).bernoulli_(1 - rate), 1 / (1 - rate)
    threshold = min(round(rate * 2**16), 2**16 - 1)
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    bits = generator.random_raw(-(-inputs.numel() // 4)).view(np.uint16)[: inputs.numel()]
    return torch.from_numpy((bits >= threshold).view(np.uint8)).view(inputs.shape), 2**16 / (2**16 - threshold)


def dropout(inputs: torch.Tensor, rate: float) -> torch.Tensor:
    if inputs.device.type != "cpu" or not 0 < rate < 1:
        return functional.dropout(inputs, rate)
    return _ScaleByMask.apply(inputs, *_draw_mask(inputs, rate))


def _masked_sum_norm(
    residual: torch.Tensor, update: torch.Tensor, mask: torch.Tensor | None, scale: float, norm: tuple[Any, ...]
) -> torch.Tensor:
    return functional.layer_norm(residual + (update if mask is None else update * mask * scale), *norm)


@functools.cache
def _compiled_sum_norm() -> Any:
    return torch.compile(_masked_sum_norm, dynamic=False)


def add_and_normalise(norm: Any, residual: torch.Tensor, update: torch.Tensor, rate: float) -> torch.Tensor:
    """`norm(residual + dropout(update))`, as one compiled kernel where a trainer has marked `norm`.

    Only the number of tokens varies, so one kernel serves chunks of every shape. The mask is drawn outside
    it, so that passes with and without a graph, which are compiled apart, drop the same elements.
    """
    if not (norm.training and getattr(norm, "is_compiled", False)) or len(update) < 2:
        return norm(residual + dropout(update, rate))
    mask, scale = _draw_mask(update, rate) if rate else (None, 1.0)
    for tokens in (residual, update) if mask is None else (residual, update, mask):
        torch._dynamo.maybe_mark_dynamic(tokens, 0)
    return _compiled_sum_norm()(
        residual, update, mask, scale, (norm.normalized_shape, norm.weight, norm.bias, norm.eps)
    )


def attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, visible: torch.Tensor | None, rate: float
) -> torch.Tensor:
    """Attention over (rows, heads, positions, size). Every query must see at least one key."""
    if not rate or queries.device.type != "cpu":
        with sdpa_kernel(SHAPE_FREE_ATTENTION) if queries.is_cuda else nullcontext():
            return functional.scaled_dot_product_attention(queries, keys, values, attn_mask=visible, dropout_p=rate)
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(-1, -2)
    if visible is not None:
        scores += torch.where(visible, 0.0, -torch.inf).to(scores.dtype)
    return dropout(scores.softmax(dim=-1), rate) @ values
