"""Matrix products: torch's own, except on processors where oneDNN is quicker."""

import functools
import os
from typing import Any

import torch
from torch import nn
from torch.nn import functional


@functools.cache
def prefers_onednn() -> bool:
    """torch sends fp32 products to MKL, which leaves AVX-512 unused on AMD processors; oneDNN uses it."""
    return (
        torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in getattr(torch.cpu, "get_capabilities", dict[str, str])().get("cpu_name", "")
    )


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


def weighted(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if inputs.dim() != 2 or not _suits_onednn(inputs, weight):
        return functional.linear(inputs, weight, bias)
    return _OneDnnLinear.apply(inputs, weight, bias) if torch.is_grad_enabled() else product(inputs, weight, bias)


def linear(module: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """Apply a linear module. One that is wrapped or hooked (by LoRA, say) is called as it is."""
    hooked = module._forward_hooks or module._forward_pre_hooks
    return weighted(inputs, module.weight, module.bias) if type(module) is nn.Linear and not hooked else module(inputs)
