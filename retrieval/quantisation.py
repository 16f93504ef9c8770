"""Linear layers in 8 bits, run by oneDNN.

Each output channel has its own weight scale, and each token its own range. One range for a whole batch, as
dynamic quantisation usually has, lets BERT's few huge activations drown the rest, and makes a text's vector
depend on its neighbours.
"""

import functools

import torch
from torch import nn

from ..modeling_cocondenser.products import limit_kernel_caches

STEPS = 254  # across a token's range. The 256th level is room for putting zero on a level
ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest whole number in the lowest byte


class _Int8Product:
    def __init__(self, whole_weights: torch.Tensor, scales: torch.Tensor) -> None:
        limit_kernel_caches()
        self.packed = torch.ops.onednn.qlinear_prepack(whole_weights.to(torch.int8), None)
        self.scales, self.zeros = scales, torch.zeros(len(scales), dtype=torch.int64)

    def __call__(self, levels: torch.Tensor) -> torch.Tensor:
        weights = (self.packed, self.scales, self.zeros, None)
        return torch.ops.onednn.qlinear_pointwise(levels, 1.0, 0, *weights, 1.0, 0, torch.float32, "none", [], "")

    def __deepcopy__(self, memo: dict) -> "_Int8Product":
        return self  # it never changes, and packed weights cannot be copied


@functools.cache
def _largest_weight() -> int:
    """Processors without VNNI add pairs of products in 16 bits, which 8-bit weights would overflow."""
    product = _Int8Product(torch.full((64, 64), 127), torch.ones(64))
    is_exact = (product(torch.full((64, 64), 255, dtype=torch.uint8)) == 64 * 127 * 255).all()
    return 127 if is_exact else 63


class Int8Linear(nn.Linear):
    """For inference alone. It keeps its fp32 weights, which are what is saved."""

    def quantise(self) -> None:
        weight = self.weight.detach().float()
        scales = weight.abs().amax(dim=1).clamp_(min=1e-20) / _largest_weight()
        whole = (weight / scales[:, None]).round_()
        self.product, self.sums = _Int8Product(whole, scales), whole.sum(dim=1) * scales

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        tokens = input.detach().reshape(-1, self.in_features).float()
        lows, highs = tokens.amin(dim=1, keepdim=True).clamp_(max=0), tokens.amax(dim=1, keepdim=True).clamp_(min=0)
        steps = highs.sub_(lows).div_(STEPS).clamp_(min=1e-20)
        zeros = lows.div_(steps).floor_().neg_()
        levels = (tokens * steps.reciprocal()).add_(zeros + ROUNDER).view(torch.int32).to(torch.uint8)
        output = self.product(levels).addcmul_(zeros, self.sums, value=-1)
        output = output.mul_(steps) if self.bias is None else torch.addcmul(self.bias, output, steps, out=output)
        return output.unflatten(0, input.shape[:-1])


def quantise_layers(model: nn.Module) -> None:
    """Embeddings, projections and heads stay in fp32: they cost little, and decide much."""
    for layers in model.requires_grad_(False).modules():
        for module in layers.modules() if isinstance(layers, nn.ModuleList) else ():
            if type(module) is nn.Linear:
                module.__class__ = Int8Linear
                Int8Linear.quantise(module)  # type: ignore[arg-type]
