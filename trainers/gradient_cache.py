"""Exact gradients for a batch of any size in bounded memory (Gao et al., 2021).

The cache knows no model: it drives the methods that `ChunkedModel` declares.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch

from ..modeling_cocondenser.base import Batch, ChunkedModel, Encoded, in_batch_order
from ..modeling_cocondenser.layout import Layout
from .memory import SMALLEST_CHUNK
from .processes import Processes

ENCODER, HEAD = 0, 1


class StepAbandoned(Exception):
    """All processes gave up the step, because one of them was told to stop."""


class MemoryExhausted(torch.OutOfMemoryError):
    """All processes gave up the step, because one of them ran out of memory. Gradients are partly added."""


@dataclass
class GradientCache:
    model: ChunkedModel
    chunk_tokens: int
    memory_bytes: float  # for graphs kept between the two passes
    autocast: Callable[[], AbstractContextManager] = nullcontext
    interrupted: Callable[[], bool] = lambda: False
    processes: Processes = field(init=False)
    kept_share: float = field(init=False, default=1.0)  # of the last batch's tokens, those encoded only once
    kept_bytes: float = field(init=False, default=0.0)  # what their graphs were estimated to take

    def __post_init__(self) -> None:
        self.processes = Processes(self.model.device)

    def backward(
        self, batch: Batch, seed: Sequence[int] = (0,), scale: float | torch.Tensor = 1.0, contrastive: bool = True
    ) -> dict[str, torch.Tensor]:
        """Add this process's part of the gradient of `scale` times the loss over all processes' rows.

        Returns its part of each loss term, unscaled. Both gradients and terms sum over the processes.
        """
        model, device = self.model, self.model.device
        layouts = model.plan_chunks(batch, self.chunk_tokens)
        local_counts = model.loss_counts(batch)
        totals = self.processes.share([0, *local_counts.values()]).sum(axis=0)[1:]
        counts = dict(zip(local_counts, totals.tolist(), strict=True))
        terms = {name: torch.zeros((), device=device) for name in counts}

        self.kept_bytes, vectors = 0.0, None
        kept: dict[int, Encoded] = {}
        if contrastive and model.batch_label_names:
            with self._phase():
                vectors, kept = self._encode_all(batch, layouts, seed)
        with self._phase():
            vector_gradients = None if vectors is None else self._differentiate_batch_loss(batch, vectors, scale, terms)
            # Backwards, so that kept graphs are freed first and the order of sums never depends on free memory.
            for number, layout in reversed(list(enumerate(layouts))):
                if self.interrupted():
                    break
                encoded = kept.pop(number, None) or self._encode(batch, layout, (*seed, number))
                with self._replayable((*seed, number), HEAD):
                    sums = model.chunk_losses(batch, layout, encoded) if counts else {}
                parts = [model.loss_weight(name) / counts[name] * total for name, total in sums.items()]
                if vector_gradients is not None:
                    parts.append((encoded.vectors * vector_gradients[layout.tensor(layout.rows)]).sum())
                if parts := [part for part in parts if part.requires_grad]:
                    (torch.stack(parts).sum() * scale).backward()
                for name, total in sums.items():
                    terms[name] = terms[name] + total.detach() / counts[name]
        return terms

    def shrink(self) -> bool:
        """After `MemoryExhausted`: keep fewer graphs, which changes no result, or else halve the chunks."""
        if self.processes.any(self.kept_bytes > 0):
            self.memory_bytes = self.kept_bytes / 2
        elif self.chunk_tokens > SMALLEST_CHUNK:
            self.chunk_tokens //= 2
        else:
            return False
        return True

    def _encode_all(
        self, batch: Batch, layouts: list[Layout], seed: Sequence[int]
    ) -> tuple[torch.Tensor | None, dict[int, Encoded]]:
        """The first pass. The last chunks keep their graphs, as many as fit, and are not encoded again."""
        is_fixed = np.array([self.model.is_fixed(batch, layout) for layout in layouts])
        with self.autocast():
            costs = ~is_fixed * [own.size * self.model.graph_bytes_per_token(int(own.widths[0])) for own in layouts]
        keeps = is_fixed | (np.cumsum(costs[::-1])[::-1] <= self.memory_bytes)
        self.kept_bytes = float(costs[keeps].sum())
        self.kept_share = float(np.average(keeps, weights=[layout.size for layout in layouts]))
        vectors, kept = [], {}
        for number, layout in enumerate(layouts):
            if self.interrupted():
                return None, {}
            with torch.set_grad_enabled(bool(keeps[number])):
                encoded = self._encode(batch, layout, (*seed, number))
            vectors.append(encoded.vectors.detach().clone())  # a view would hold all the chunk's states
            if keeps[number]:
                kept[number] = encoded
        return in_batch_order(vectors, layouts), kept

    def _differentiate_batch_loss(
        self, batch: Batch, vectors: torch.Tensor, scale: float | torch.Tensor, terms: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """The gradient at this process's vectors. Its part of each loss is added to `terms`."""
        model, gather, count = self.model, self.processes.gather_rows, self.processes.count
        everyone, own_rows = gather(vectors)
        labels = {name: gather(batch[name])[0] for name in model.batch_label_names}
        head = [parameter for parameter in model.batch_parameters() if parameter.requires_grad]
        leaves = [everyone.requires_grad_(), *head]
        gradients = [torch.zeros_like(leaf) for leaf in leaves]
        for name, part in model.batch_losses(everyone, labels):
            found = torch.autograd.grad(part * model.loss_weight(name), leaves, retain_graph=True)
            torch._foreach_add_(gradients, list(found))
            terms[name] = terms.get(name, 0) + part.detach() / count
        if head:  # every process has found the head's whole gradient, and they will be summed
            torch.autograd.backward(head, [gradient * scale / count for gradient in gradients[1:]])
        return gradients[0][own_rows, : vectors.shape[1]]

    def _encode(self, batch: Batch, layout: Layout, seed: Sequence[int]) -> Encoded:
        with self._replayable(seed, ENCODER):
            return self.model.encode_chunk(batch, layout)

    @contextmanager
    def _replayable(self, seed: Sequence[int], stage: int) -> Iterator[None]:
        """The same dropout and precision, whenever and however often this stage of this chunk runs."""
        torch.manual_seed(int(np.random.SeedSequence([*seed, self.processes.rank, stage]).generate_state(1)[0]))
        with self.autocast():
            yield

    @contextmanager
    def _phase(self) -> Iterator[None]:
        """Work that each process does alone. At its end they agree whether to go on."""
        device, is_exhausted = self.model.device, False
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield
        except torch.OutOfMemoryError:
            is_exhausted = True
        interruptions, exhaustions = self.processes.share([self.interrupted(), is_exhausted]).T
        if interruptions.any():
            raise StepAbandoned
        if exhaustions.any():
            raise MemoryExhausted("A process ran out of memory; zero the gradients, call `shrink` and repeat the step.")
