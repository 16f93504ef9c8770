"""Matrix products, dropout and attention: torch's own, except where a CPU has a quicker equivalent."""

import functools
import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which builds a plan for each new shape, and nearly every block has one.
SHAPE_FREE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@functools.cache
def prefers_onednn() -> bool:
    """torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD processors; oneDNN uses it."""
    return (
        torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", "")
    )


def gpu_has_bf16() -> bool:
    """Asked of the last GPU alone, by its properties, so that no process takes memory on another's."""
    return torch.cuda.is_available() and torch.cuda.get_device_properties(torch.cuda.device_count() - 1).major >= 8


def inference_autocast(device: torch.device, precision: str) -> AbstractContextManager:
    return torch.autocast(device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


@functools.cache
def limit_kernel_caches() -> None:
    """oneDNN and its wrapper keep a kernel for each of the last 1,024 shapes, and every chunk has new shapes.

    Those would hold and fragment gigabytes. torch has no call for this; both read a variable when first used.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")


def _suits_onednn(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    if inputs.device.type != "cpu" or torch.compiler.is_compiling():
        return False
    limit_kernel_caches()
    return (
        inputs.dtype == torch.float32
        and len(inputs) > 0
        and (len(inputs) >= 64 or weight.numel() >= 2**17)
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and prefers_onednn()
    )


def product(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`inputs @ weight.T + bias`, for use where no graph is needed."""
    if _suits_onednn(inputs, weight):
        # Each new shape costs a compilation, which would outweigh a single query's product.
        rows, lack = len(inputs), -len(inputs) % 8 if len(inputs) < 64 else 0
        padded = functional.pad(inputs, (0, 0, 0, lack)) if lack else inputs
        result = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
        return result[:rows].clone() if lack else result
    result = inputs @ weight.T
    return result if bias is None else result.add_(bias)


def weight_gradient(output_gradient: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    if len(inputs) < 64 or not _suits_onednn(inputs, inputs):
        return output_gradient.T @ inputs
    # oneDNN copies a transposed left operand. Given many rows, it pays to make that the narrower one.
    if inputs.shape[1] < min(len(inputs), output_gradient.shape[1]):
        return product(inputs.T, output_gradient.T).T
    return product(output_gradient.T, inputs.T)


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        return (
            product(gradient, weight.T) if ctx.needs_input_grad[0] else None,
            weight_gradient(gradient, inputs) if ctx.needs_input_grad[1] else None,
            gradient.sum(dim=0) if ctx.needs_input_grad[2] else None,
        )


def shared_input(inputs: torch.Tensor) -> torch.Tensor:
    """In the precision of autocast's products, so that those that read it make and keep one copy between them."""
    device = inputs.device.type
    is_cast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device) and inputs.dtype == torch.float32
    return inputs.to(torch.get_autocast_dtype(device)) if is_cast else inputs


def weighted(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if inputs.dim() != 2 or not _suits_onednn(inputs, weight):
        return functional.linear(inputs, weight, bias)
    return _OneDnnLinear.apply(inputs, weight, bias) if torch.is_grad_enabled() else product(inputs, weight, bias)


def linear(module: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Apply a linear module. One that is wrapped or hooked (by LoRA, say) is called as it is."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    return weighted(inputs, module.weight, module.bias) if type(module) is nn.Linear and not hooked else module(inputs)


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
    if queries.is_cuda:
        with sdpa_kernel(SHAPE_FREE_ATTENTION):
            return functional.scaled_dot_product_attention(queries, keys, values, attn_mask=visible, dropout_p=rate)
    if not rate or queries.device.type != "cpu":
        return functional.scaled_dot_product_attention(queries, keys, values, attn_mask=visible, dropout_p=rate)
    scores = (queries * queries.shape[-1] ** -0.5) @ keys.transpose(-1, -2)
    if visible is not None:
        scores += torch.where(visible, 0.0, -torch.inf).to(scores.dtype)
    return dropout(scores.softmax(dim=-1), rate) @ values
