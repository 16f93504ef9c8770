"""How the rows of a padded batch are regrouped so that almost no padding is computed.

A batch is cut into chunks by a token budget. A chunk's tokens lie in one flat (tokens, hidden) tensor,
which is all that linear layers need. For attention it is viewed as a few rectangular blocks, each
holding rows of nearly equal length. Indices are worked out on the host, so a GPU is never waited for.
"""

import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch


def send(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the host without waiting for the device, which on a GPU takes pinned memory."""
    tensor = torch.as_tensor(values)
    return (tensor.contiguous().pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Block(NamedTuple):
    rows: int
    width: int
    is_token: torch.Tensor | None  # (rows, width), or None when the block has no padding


class Reads(NamedTuple):
    """The few positions whose output is needed, and their arrangement as attention queries."""

    positions: torch.Tensor  # into the flat tokens
    widths: list[int]  # query slots per row, for each block
    slots: torch.Tensor  # the slot of each position
    sources: torch.Tensor  # for each slot, an index into `positions`


class Layout:
    """One chunk. `rows` names its rows of the batch, longest first; `starts` is where each begins."""

    def __init__(self, rows: np.ndarray, batch_lengths: np.ndarray, block_padding: int, device: torch.device) -> None:
        self.device = device
        self.rows = rows[np.argsort(-batch_lengths[rows], kind="stable")]
        lengths = batch_lengths[self.rows]
        self.block_starts = _block_starts(lengths.tolist(), block_padding)
        self.block_rows = np.diff(self.block_starts, append=len(rows))
        self._place(lengths, np.repeat(lengths[self.block_starts], self.block_rows))

    def _place(self, lengths: np.ndarray, widths: np.ndarray) -> None:
        self.lengths, self.widths = lengths, widths
        self.starts = np.cumsum(widths) - widths
        self.size = int(widths.sum())

    def resized(self, lengths: np.ndarray, widths: np.ndarray) -> "Layout":
        """The same rows and blocks, with other numbers of attended and of computed positions."""
        layout = copy.copy(self)
        vars(layout).pop("blocks", None)
        layout._place(lengths, widths)
        return layout

    @cached_property
    def blocks(self) -> list[Block]:
        widths = self.widths[self.block_starts].tolist()
        return [
            Block(
                len(lengths),
                width,
                None if lengths.min() == width else self.tensor(np.arange(width) < lengths[:, None]),
            )
            for lengths, width in zip(np.split(self.lengths, self.block_starts[1:]), widths, strict=True)
        ]

    @property
    def token_rows(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.rows)), self.widths)

    @property
    def token_columns(self) -> np.ndarray:
        return np.arange(self.size) - np.repeat(self.starts, self.widths)

    def tensor(self, array: np.ndarray) -> torch.Tensor:
        return send(array, self.device)

    def pack(self, padded: torch.Tensor) -> np.ndarray:
        """This chunk's entries of a (batch, length, ...) host tensor, in flat order."""
        return padded.numpy()[self.rows[self.token_rows], self.token_columns]

    def split(self, flat: torch.Tensor, widths: list[int] | None = None) -> list[torch.Tensor]:
        """Views of a flat tensor as (rows, width, ...) for each block."""
        widths = widths or [block.width for block in self.blocks]
        shapes = [(block.rows, width) for block, width in zip(self.blocks, widths, strict=True)]
        parts = flat.split([rows * width for rows, width in shapes]) if len(shapes) > 1 else (flat,)
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def reads(self, positions: np.ndarray) -> Reads:
        rows = np.searchsorted(self.starts, positions, side="right") - 1
        counts = np.bincount(rows, minlength=len(self.rows))
        widths = np.maximum(np.maximum.reduceat(counts, self.block_starts), 1)
        row_widths = np.repeat(widths, self.block_rows)
        shift = (np.cumsum(row_widths) - row_widths) - (np.cumsum(counts) - counts)
        order = np.argsort(rows, kind="stable")
        slots = np.empty_like(positions)
        slots[order] = np.arange(len(positions)) + shift[rows[order]]
        sources = np.zeros(row_widths.sum(), dtype=np.int64)
        sources[slots] = np.arange(len(positions))
        return Reads(self.tensor(positions), widths.tolist(), self.tensor(slots), self.tensor(sources))


class Rectangle:
    """Stands in for a `Layout` over one padded batch, in torch operations alone, which exporters can trace."""

    def __init__(self, is_token: torch.Tensor) -> None:
        self.blocks = [Block(is_token.shape[0], is_token.shape[1], is_token)]

    def split(self, flat: torch.Tensor, widths: None = None) -> list[torch.Tensor]:
        return [flat.unflatten(0, self.blocks[0][:2])]


def _block_starts(descending_lengths: list[int], block_padding: int) -> np.ndarray:
    """Open a new block whenever the current one would hold more than `block_padding` padding tokens."""
    starts, padding = [0], 0
    for row, length in enumerate(descending_lengths):
        padding += descending_lengths[starts[-1]] - length
        if padding > block_padding:
            starts.append(row)
            padding = 0
    return np.array(starts)


def cut_chunks(groups: np.ndarray, lengths: np.ndarray, token_budget: int) -> list[np.ndarray]:
    """Share out `groups` (groups, rows that must stay together) among chunks, longest first.

    Chunks are about equally full. None passes the budget, unless a single group does.
    """
    sizes = lengths[groups].sum(axis=1)
    order = np.argsort(-sizes, kind="stable")
    ends = np.cumsum(sizes[order])
    chunks, first, done = [], 0, 0
    while first < len(order):
        left = int(ends[-1]) - done
        share = left / -(-left // token_budget)
        enough = int(np.searchsorted(ends, done + share)) + 1
        fitting = int(np.searchsorted(ends, done + token_budget, side="right"))
        last = max(first + 1, min(enough, fitting))
        chunks.append(groups[order[first:last]].ravel())
        first, done = last, int(ends[last - 1])
    return chunks
