"""How much memory activations may take, and the chunk size that follows."""

import os
from pathlib import Path

import psutil
import torch

from ..modeling_cocondenser.base import ChunkedModel

# Past these sizes a chunk is no faster: on a CPU its states fall out of the processor's cache.
CPU_CHUNK_STATES, CPU_CHUNK_TOKENS = 2**21, 2**13
GPU_CHUNK_TOKENS = 2**16
SMALLEST_CHUNK = 256


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return (
            torch.cuda.mem_get_info(device)[0]
            + torch.cuda.memory_reserved(device)
            - torch.cuda.memory_allocated(device)
        )
    free = min(psutil.virtual_memory().available, _container_headroom())
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _container_headroom() -> float:
    """Containers and Slurm jobs are limited by a control group, which the machine's figures do not show."""
    root, membership = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
    own = membership.read_text().rpartition("0::/")[2].strip() if membership.exists() else ""
    files = [root / "memory/memory.limit_in_bytes", *(root / f / "memory.max" for f in [Path(own), *Path(own).parents])]
    limits = [int(text) for file in files if os.path.isfile(file) and (text := file.read_text().strip()).isdecimal()]
    return min(limits, default=float("inf")) - psutil.Process().memory_info().rss


def activation_bytes(model: ChunkedModel, memory_gb: float | None) -> float:
    """The user's figure, or a share of what is free once gradients and Adam's two moments are allowed for."""
    if memory_gb is not None:
        return memory_gb * 2**30
    optimiser = 3 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    share = 0.75 if model.device.type == "cuda" else 0.5  # a step recovers from a full GPU, but not from a kill
    return max(0.0, free_bytes(model.device) - optimiser) * share


def chunk_tokens_for(model: ChunkedModel, memory_bytes: float) -> int:
    """A power of two, so that small changes in free memory do not change a run's dropout."""
    on_cpu = model.device.type == "cpu"
    fastest = (
        min(CPU_CHUNK_TOKENS, CPU_CHUNK_STATES // model.encoder.config.hidden_size) if on_cpu else GPU_CHUNK_TOKENS
    )
    fitting = int(memory_bytes / 2 / model.graph_bytes_per_token(model.settings.passage_max_length))
    return 2 ** (max(SMALLEST_CHUNK, min(fastest, fitting)).bit_length() - 1)
