"""Digests of weights. Runs and checkpoints store them, so the bytes that are hashed must never change."""

import hashlib
from collections.abc import Iterable

import torch


def tensor_digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]
