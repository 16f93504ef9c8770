"""The losses behind every objective. Large score matrices are computed in blocks, and never held."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .layout import send
from .products import product, weight_gradient

IGNORED = -100
NO_KEY = -1
SCORES_PER_BLOCK = 2**21


def block_scale(tensor: torch.Tensor) -> int:
    """A CPU wants blocks that fit its cache, and a GPU few of them."""
    return 1 if tensor.device.type == "cpu" else 16


def inner_products(anchors: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    return anchors @ candidates.T


def contrastive_losses(
    vectors: torch.Tensor,
    anchors: torch.Tensor,
    candidates: torch.Tensor,
    targets: torch.Tensor,
    keys: torch.Tensor,
    relevant_keys: torch.Tensor,
    temperature: float,
    score: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = inner_products,
    numbers_per_score: int = 1,
) -> Iterator[torch.Tensor]:
    """Parts that sum to the mean cross-entropy of each anchor picking its target among the candidates.

    `anchors` and `candidates` index the rows of `vectors`, and `targets` indexes `candidates`. A candidate
    whose key is among an anchor's `relevant_keys` (rows, any number) is no negative for that anchor.
    All but `vectors` are on the host. Each part has a graph of its own, so it can be differentiated and
    freed before the next is made.
    """
    anchors, candidates, targets, candidate_keys, relevant_keys = (
        send(indices, vectors.device) for indices in (anchors, candidates, targets, keys[candidates], relevant_keys)
    )
    block_size = max(1, block_scale(vectors) * SCORES_PER_BLOCK // (len(candidates) * numbers_per_score))
    for rows, columns in zip(anchors.split(block_size), targets.split(block_size), strict=True):
        relevant = relevant_keys[rows].sort(dim=1).values
        nearest = torch.searchsorted(relevant, candidate_keys.expand(len(rows), -1).contiguous())
        excluded = relevant.gather(1, nearest.clamp_(max=relevant.shape[1] - 1)) == candidate_keys
        excluded.scatter_(1, columns[:, None], False)
        with torch.autocast(vectors.device.type, enabled=False):
            scores = score(vectors[rows], vectors[candidates]) / temperature
            loss = functional.cross_entropy(scores.masked_fill_(excluded, -torch.inf), columns, reduction="sum")
        yield loss / len(anchors)


# The next three take each query's own scores, (queries, passages), positive first and -inf where a group is short.


def group_contrastive_loss(scores: torch.Tensor) -> torch.Tensor:
    return -scores.log_softmax(dim=1)[:, 0].mean()


def triplet_loss(scores: torch.Tensor) -> torch.Tensor:
    """The mean of sigmoid(negative - positive) over all triples (Jung et al., 2022)."""
    negatives = scores[:, 1:]
    return (negatives - scores[:, :1]).sigmoid().sum() / (negatives != -torch.inf).sum().clamp(min=1)


def distillation_loss(scores: torch.Tensor, teacher_scores: torch.Tensor) -> torch.Tensor:
    """The mean KL divergence from the teacher's softmax to the model's."""
    own = scores.log_softmax(dim=1).masked_fill(teacher_scores == -torch.inf, 0)
    return functional.kl_div(own, teacher_scores.to(own.dtype).softmax(dim=1), reduction="batchmean")


class _VocabularyLoss(torch.autograd.Function):
    """Takes each block's gradients while its logits are at hand, instead of keeping the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, labels: torch.Tensor
    ) -> torch.Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        wanted = ctx.needs_input_grad
        matrix, offset = weight.to(dtype), None if bias is None else bias.to(dtype)
        # Tensor cores are several times slower on a size such as 30,522, so impossible tokens round it up.
        if dtype != weight.dtype and (lack := -len(weight) % 64):
            offset = functional.pad(matrix.new_zeros(len(weight)) if offset is None else offset, (0, lack), value=-1e4)
            matrix = functional.pad(matrix, (0, 0, 0, lack))
        loss = hidden.new_zeros((), dtype=torch.promote_types(dtype, torch.float32))
        hidden_gradients = []
        matrix_gradient = offset_gradient = None
        block_size = max(256, hidden.shape[1]) if device == "cpu" else 4096
        for states, tokens in zip(hidden.to(dtype).split(block_size), labels.split(block_size), strict=True):
            answers = (torch.arange(len(tokens), device=hidden.device), tokens)
            logits = product(states, matrix, offset)
            log_probabilities = torch.log_softmax(logits, dim=1, out=logits if device == "cpu" else None)
            right = log_probabilities[answers]
            loss -= right.sum(dtype=loss.dtype)
            if not any(wanted):
                continue
            errors = log_probabilities.exp_().index_put_(answers, right.expm1().to(log_probabilities.dtype)).to(dtype)
            hidden_gradients.append(product(errors, matrix.T))
            if wanted[1]:
                part = weight_gradient(errors, states)[: len(weight)]
                matrix_gradient = part.to(weight.dtype) if matrix_gradient is None else matrix_gradient.add_(part)
            if wanted[2]:
                part = errors.sum(dim=0)[: len(weight)]
                offset_gradient = part.to(weight.dtype) if offset_gradient is None else offset_gradient.add_(part)
        if any(wanted):
            ctx.save_for_backward(torch.cat(hidden_gradients).to(hidden.dtype), matrix_gradient, offset_gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # In place unless the graph is to be used again: a vocabulary-sized copy costs as much as a product.
        times = torch.mul if torch._C._autograd._get_current_graph_task_keep_graph() else torch.Tensor.mul_
        return *(None if gradient is None else times(gradient, scale) for gradient in ctx.saved_tensors), None


def vocabulary_loss(hidden: torch.Tensor, decoder: nn.Linear, labels: torch.Tensor) -> torch.Tensor:
    """The summed cross-entropy of `decoder(hidden)` against `labels`."""
    weight, bias = decoder.weight, decoder.bias
    if not torch.is_grad_enabled():
        return _VocabularyLoss.apply(hidden, weight.detach(), None if bias is None else bias.detach(), labels)
    return _VocabularyLoss.apply(hidden, weight, bias, labels)
