"""The few exchanges between processes that training needs. With one process, each does nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional

from ..modeling_cocondenser.errors import InputError
from ..modeling_cocondenser.losses import NO_KEY

Result = TypeVar("Result")


_GROUPS: WeakValueDictionary[str, Any] = WeakValueDictionary()  # weak, so that they end with the launcher's group


def _host_group() -> Any:
    """Host values travel over gloo. Through NCCL, reading them would wait for all the GPU's queued work."""
    if "gloo" in dist.get_backend():
        return None
    if "host" not in _GROUPS:
        _GROUPS["host"] = dist.new_group(backend="gloo")
    return _GROUPS["host"]


class Processes:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        active = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if active else 0
        self.count = dist.get_world_size() if active else 1

    def _gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        dist.all_gather(parts, tensor.contiguous(), _host_group() if tensor.is_cpu else None)
        return parts

    def share(self, values: Sequence[float]) -> np.ndarray:
        """Every process's `values`, shaped (processes, values)."""
        if self.count == 1:
            return np.array([values], dtype=np.float64)
        return torch.stack(self._gather(torch.tensor(values, dtype=torch.float64))).numpy()

    def any(self, condition: bool) -> bool:
        return bool(self.share([condition]).any())

    def gather_rows(self, tensor: torch.Tensor) -> tuple[torch.Tensor, slice]:
        """All processes' rows in rank order, and where this one's lie. Narrow rows are filled: 0, or NO_KEY."""
        if self.count == 1:
            return tensor, slice(None)
        shapes = self.share(tensor.shape).astype(np.int64)
        shortfall = (shapes.max(axis=0) - tensor.shape).tolist()
        filling = 0 if tensor.is_floating_point() else NO_KEY
        padded = functional.pad(tensor, [side for lack in reversed(shortfall) for side in (0, lack)], value=filling)
        rows = shapes[:, 0].tolist()
        first = sum(rows[: self.rank])
        joined = torch.cat([part[:count] for part, count in zip(self._gather(padded), rows, strict=True)])
        return joined, slice(first, first + rows[self.rank])

    def sum_gradients(self, parameters: Iterable[torch.nn.Parameter]) -> None:
        """Sum the gradients of all processes in one all-reduce.

        A trainable parameter that this update did not reach gets zeros, so that the optimiser treats it
        alike on any number of processes.
        """
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in trained]
        if self.count > 1:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(flat)
            gradients = list(flat.split([parameter.numel() for parameter in trained]))
        for parameter, gradient in zip(trained, gradients, strict=True):
            parameter.grad = gradient.view_as(parameter)

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            dist.broadcast(tensor.detach(), src=0)

    def on_first(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the first process. Every process gets its result, or its error."""
        outcome: list[Any] = [None, None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (InputError, OSError) as error:
                outcome[1] = error
        if self.count > 1:
            dist.broadcast_object_list(outcome, src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]
