"""How many operations a piece of work spends on matrix products, and how many this machine can do."""

import time
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class ProductCounter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = function.__name__
        if "linear_pointwise" in name:
            self.total += 2 * args[0].numel() * result.shape[-1]
        elif "flash_attention_for_cpu" in name:
            queries, keys = args[1:3] if "backward" in name else args[:2]
            self.total += (10 if "backward" in name else 4) * queries.numel() * keys.shape[-2]
        elif formula := flop_registry.get(function.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


@cache
def product_rate(device: str, precision: str) -> float:
    """Operations per second in the best of ten large products, by the quicker of torch's libraries."""
    size = 2048 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device)
    if precision == "int8":
        whole = (20 * matrix).to(torch.int8)
        ways = [partial(torch._int_mm, whole, whole.T)]
    else:
        matrix = matrix.bfloat16() if precision == "bf16" else matrix
        ways = [partial(torch.mm, matrix, matrix.T.clone())]
        if device == "cpu" and precision == "fp32" and torch.backends.mkldnn.is_available():
            ways.append(partial(torch.ops.mkldnn._linear_pointwise, matrix, matrix, None, "none", [], ""))
    seconds = []
    for way in 10 * ways:
        started = clock()
        way()
        seconds.append(clock() - started)
    return 2 * size**3 / min(seconds)
