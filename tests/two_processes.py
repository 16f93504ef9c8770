"""Run by `test_processes.py` under a launcher. Each process writes what it saw to a file of its own."""

import math
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from accelerate import PartialState
from plain import gradient_of
from plain_rankers import make_ranker, training_batch
from test_trainers import ROWS, TEXTS, logged, on, trainer_for, weights_of
from tiny import make_batch, make_model

from cocondenser.corpora.samplers import SAMPLERS
from cocondenser.recipes import finetune
from cocondenser.trainers import CachedTrainingArguments, GradientCache, RetrieverTrainer

CACHE_CASES = [(objective, memory) for objective in SAMPLERS for memory in (0, math.inf)]
RANKER_CASES = [
    ("dense", "ss-lora", "distill"),
    ("twinbert", "prefix", "contrastive"),
    ("colbert", "full", "contrastive"),
    ("monobert", "lora", "triplet"),
]
TRAINER_CASES = {
    "uneven": {"batch_size": 7, "max_steps": 7},
    "accumulated": {"batch_size": 10, "gradient_accumulation_steps": 2},
}


def whole_batch(objective, backbone):
    torch.manual_seed(0)
    model = make_model(objective, backbone)
    return model, make_batch(objective, model)


def cache_case(objective, memory, backbone, rank):
    """Five documents in many chunks on one process, and two in one chunk on the other."""
    model, batch = whole_batch(objective, backbone)
    cut = len(batch["input_ids"]) // 7 * 5
    own = {name: tensor[cut:] if rank else tensor[:cut] for name, tensor in batch.items()}
    cache = GradientCache(model, 10**6 if rank else 40, memory)
    terms = cache.backward(own)
    cache.processes.sum_gradients(model.parameters())
    return {name: term.item() for name, term in terms.items()}, gradient_of(model)


def ranker_case(ranker, tuning, loss, backbone, rank):
    model = make_ranker(ranker, backbone, tuning, loss=loss, passage_max_length=100)
    cache = GradientCache(model, 70, 0)
    cache.backward(training_batch(model, rank, 2))
    cache.processes.sum_gradients(model.parameters())
    return gradient_of(model)


def two_rounds_case(backbone, collection, output):
    return finetune(backbone, collection, output, rounds=2, max_steps=3, batch_size=8, negative_pool=3, mining_depth=9)


def trainer_case(name, backbone, output):
    trainer = trainer_for(
        "cocondenser", backbone, output, optim="sgd", head_warmup=2, logging_steps=1, **TRAINER_CASES[name]
    )
    before = weights_of(trainer.model)
    trainer.train()
    return logged(trainer, "loss"), weights_of(trainer.model) - before


def short_of_memory_case(backbone, output, rank):
    """One process runs out once, with host values in a group of their own as they are beside NCCL."""
    backward, failures = torch.Tensor.backward, [torch.OutOfMemoryError] * rank

    def failing(loss):
        backward(loss)
        if failures:
            raise failures.pop()

    with patch.object(torch.Tensor, "backward", failing), patch.object(dist, "get_backend", lambda: "nccl"):
        return trainer_case("accumulated", backbone, output)


def shared_positives_case(backbone, output):
    """Few passages for many queries, so that true matches meet across processes."""
    rows = [row | {"positive": TEXTS[i % 3], "query": TEXTS[i % 11][:20]} for i, row in enumerate(ROWS)]
    args = CachedTrainingArguments(
        str(output), batch_size=9, max_steps=5, logging_steps=1, disable_tqdm=True, use_cpu=True
    )
    trainer = RetrieverTrainer(make_model("ict", backbone), args, train_dataset=rows)
    trainer.train()
    return logged(trainer, "loss")


def main(backbone, collection, work):
    rank = PartialState(cpu=True).process_index
    seen = {case: cache_case(*case, backbone, rank) for case in CACHE_CASES}
    seen |= {case: ranker_case(*case, backbone, rank) for case in RANKER_CASES}
    seen["two rounds"] = two_rounds_case(backbone, collection, work / "rounds").development

    all_reduce, reductions = dist.all_reduce, []
    dist.all_reduce = lambda tensor, *args, **kwargs: (
        reductions.append(tensor.numel()) or all_reduce(tensor, *args, **kwargs)
    )
    for name in TRAINER_CASES:
        reductions.clear()
        seen[name] = trainer_case(name, backbone, work / name)
        seen[name, "reductions"] = sum(size > 100 for size in reductions)
    seen["shared positives"] = shared_positives_case(backbone, work / "shared")

    seen["short of memory"] = short_of_memory_case(backbone, work / "memory", rank)

    stream = iter(TEXTS[:30] if rank else TEXTS * 5)
    seen["short stream"] = trainer_for("crop", backbone, work / "stream", stream, max_steps=20).train().global_step

    stop = on("on_step_begin", lambda step, _: rank == 1 and step == 3 and signal.raise_signal(signal.SIGTERM))
    try:
        trainer_for("cocondenser", backbone, work / "signal", callbacks=stop).train()
    except SystemExit as stopped:
        seen["signal"] = stopped.code
    torch.save(seen, work / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
