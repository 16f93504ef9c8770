"""What a GPU needs. Each test also runs on the CPU, or on the meta device, which holds no values to wait for."""

import contextlib
import math
import multiprocessing
import os
import shutil
import signal
from functools import partial

import pytest
import torch
from devices import DEVICES, needs_gpu
from plain import LOSSES, gradient_of, plain_step, relative_error
from plain_rankers import losses, make_ranker, training_batch
from test_trainers import TEXTS, logged, on, trainer_for, weights_of
from tiny import make_batch, make_model, make_texts
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cocondenser.modeling_cocondenser import DenseRetriever, InputError
from cocondenser.retrieval import retrieve
from cocondenser.retrieval.evaluation_inputs import as_documents
from cocondenser.trainers import CachedTrainingArguments, GradientCache, arguments

RANKERS = [
    ("dense", "full", "contrastive"),
    ("dense", "ss-lora", "distill"),
    ("twinbert", "prefix", "contrastive"),
    ("colbert", "prompt", "contrastive"),
    ("colbert", "full", "triplet"),
    ("monobert", "lora", "distill"),
]
CASES = [*LOSSES, *RANKERS]


def case_of(case, backbone):
    """A model, a batch and the oracle's losses."""
    if case in LOSSES:
        model = make_model(case, backbone)
        return model, make_batch(case, model), LOSSES[case]
    model = make_ranker(case[0], backbone, case[1], loss=case[2], passage_max_length=100)
    return model, training_batch(model), losses


def train_on(device, backbone, output, callbacks=None, **options):
    trainer = trainer_for("cocondenser", backbone, output, callbacks=callbacks, use_cpu=device == "cpu", **options)
    assert trainer.model.device.type == device
    return trainer


@needs_gpu
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("memory_bytes", [0, math.inf])
def test_cuda_gives_the_plain_gradient(tiny_backbone, case, memory_bytes):
    model, batch, oracle = case_of(case, tiny_backbone)
    _, expected = plain_step(oracle, model, batch)
    GradientCache(model.cuda(), 100, memory_bytes).backward(batch)
    assert relative_error(gradient_of(model), expected) < 1e-4


class RefuseBlockingCopies(TorchDispatchMode):
    """A GPU would fetch a host operand itself, and wait. Reading a value fails on the meta device anyway."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        inputs, outputs = ([leaf for leaf in tree_leaves(own) if torch.is_tensor(leaf)] for own in (args, result))
        if any(own.is_cpu and own.dim() for own in inputs) and any(own.is_meta for own in outputs):
            assert (kwargs or {}).get("non_blocking"), function
        return result


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_step_never_waits_for_the_device(backbone_of, case, monkeypatch):
    model, batch, _ = case_of(case, backbone_of(dropout=0.1))
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())  # it has no meta form
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    cache = GradientCache(model.to("meta"), 100, 0)
    with RefuseBlockingCopies():
        terms = cache.backward(batch)
    assert terms and all(term.is_meta for term in terms.values())
    assert any(parameter.grad is not None for parameter in model.parameters())


@needs_gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_cuda_step_never_synchronises(backbone_of, case):
    model, batch, _ = case_of(case, backbone_of(dropout=0.1))
    cache = GradientCache(model.cuda(), 100, 0, partial(torch.autocast, "cuda", torch.bfloat16))
    cache.backward(batch)  # loads the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        terms = cache.backward(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(term.isfinite() for term in terms.values())


@pytest.mark.parametrize(
    ("options", "launcher", "expected"),
    [({}, "no", True), ({"bf16": False}, "no", False), ({"fp16": True}, "no", False), ({}, "fp16", False)],
)
def test_bf16_is_the_default_on_a_gpu_that_has_it(options, launcher, expected, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(arguments, "gpu_has_bf16", lambda: True)
    monkeypatch.setattr(arguments.TrainingArguments, "__post_init__", lambda self: None)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    assert CachedTrainingArguments(**options).bf16 is expected
    on_cpu = CachedTrainingArguments(use_cpu=True)
    assert (on_cpu.bf16, on_cpu.dataloader_num_workers) == (False, 0)


@pytest.mark.parametrize("device", DEVICES)
def test_default_training_follows_the_cpu_in_fp32(tiny_backbone, tmp_path, device):
    options = {"logging_steps": 1, "head_warmup": 0}
    reference = train_on("cpu", tiny_backbone, tmp_path / "cpu", optim="adamw_torch", **options)
    reference.train()
    trainer = train_on(device, tiny_backbone, tmp_path / "own", save_steps=3, **options)
    trainer.train()
    assert trainer.optimizer.defaults["fused"]
    assert trainer.args.bf16 == (device == "cuda" and torch.cuda.get_device_capability()[0] >= 8)
    assert logged(trainer, "loss") == pytest.approx(logged(reference, "loss"), rel=0.05)
    resumed = train_on(device, tiny_backbone, tmp_path / "again", **options)
    resumed.train(tmp_path / "own/checkpoint-3")
    assert logged(resumed, "loss") == pytest.approx(logged(trainer, "loss"), rel=0.01)


def limit_memory(model, most_tokens, most_graphs=math.inf):
    """Fails as a full device would, in the middle of a step and with some gradients already added."""
    encode, losses_of, graphs = model.encode_chunk, model.chunk_losses, []

    def encode_chunk(batch, layout):
        graphs.extend([layout] * torch.is_grad_enabled())
        return encode(batch, layout)

    def chunk_losses(batch, layout, encoded):
        held, graphs[:] = len(graphs), []
        if torch.is_grad_enabled() and (layout.size > most_tokens or held > most_graphs):
            raise torch.OutOfMemoryError
        return losses_of(batch, layout, encoded)

    model.encode_chunk, model.chunk_losses = encode_chunk, chunk_losses


@pytest.mark.parametrize("accumulation", [1, 2])
def test_running_out_of_memory_first_keeps_fewer_graphs_which_changes_nothing(backbone_of, tmp_path, accumulation):
    options = {"chunk_tokens": 40, "gradient_accumulation_steps": accumulation, "max_steps": 3, "head_warmup": 0}
    roomy, tight = (train_on("cpu", backbone_of(dropout=0.2), tmp_path / name, **options) for name in "ab")
    limit_memory(tight.model, math.inf, most_graphs=2)
    for trainer in (roomy, tight):
        trainer.train()
    assert tight.cache.kept_share < roomy.cache.kept_share and tight.cache.chunk_tokens == 40
    assert torch.equal(weights_of(tight.model), weights_of(roomy.model))


def test_running_out_of_memory_then_halves_the_chunks(tiny_backbone, tmp_path, monkeypatch):
    seen, backward = [], torch.Tensor.backward
    hook = on("on_pre_optimizer_step", lambda _, model: seen.append(gradient_of(model)))
    options = {"batch_size": 32, "max_steps": 1, "max_grad_norm": 0, "chunk_tokens": 2048}
    trainer = train_on("cpu", tiny_backbone, tmp_path, hook, **options)
    _, expected = plain_step(LOSSES["cocondenser"], trainer.model, next(trainer.data.batches(trainer.plan, [0])))

    def failing_late(loss):
        backward(loss)
        if trainer.cache.chunk_tokens > 512:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.Tensor, "backward", failing_late)
    trainer.train()
    assert trainer.schedule.state.chunk_tokens == 512
    assert relative_error(seen[0], expected) < 1e-5


def test_a_model_that_never_fits_is_reported(tiny_backbone, tmp_path):
    trainer = train_on("cpu", tiny_backbone, tmp_path)
    limit_memory(trainer.model, 0)
    with pytest.raises(InputError, match="out of memory even with chunks of 256"):
        trainer.train()


@needs_gpu
def test_cuda_recovers_from_really_running_out(backbone_of, tmp_path):
    def allow_400_mb(*_):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 4e8) / torch.cuda.mem_get_info()[1])

    def allow_all(*_):
        torch.cuda.set_per_process_memory_fraction(1.0)

    hooks = on("on_step_begin", allow_400_mb) + on("on_pre_optimizer_step", allow_all)
    options = {"batch_size": 512, "max_steps": 2, "memory_gb": 1000, "chunk_tokens": 2**16, "use_cpu": False}
    trainer = trainer_for("crop", backbone_of(intermediate_size=16384), tmp_path, make_texts(600), hooks, **options)
    try:
        assert trainer.train().global_step == 2
    finally:
        allow_all()
    assert trainer.cache.chunk_tokens < 2**16


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_the_estimate_of_a_graph_is_a_close_upper_bound(backbone_of, device, precision):
    model = make_model("crop", backbone_of(dropout=0.1, hidden_size=64, intermediate_size=256), pooling="mean")
    batch, held = make_batch("crop", model.to(device), documents=600, max_length=64), {}
    (layout,) = model.plan_chunks(batch, 10**6)
    weights = {weight.data_ptr() for weight in model.parameters()}

    def note(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autocast(device, precision, precision != torch.float32):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            assert model.encode_chunk(batch, layout).vectors.requires_grad
        estimate = layout.size * model.graph_bytes_per_token(int(layout.widths[0]))
    assert 0.6 * estimate < sum(size for place, size in held.items() if place not in weights) < estimate


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("device", DEVICES)
def test_compiling_serves_every_shape_and_keeps_the_step_exact(backbone_of, tmp_path, device):
    from torch._dynamo.utils import counters

    def gradients(name, dropout, **options):
        seen = []
        hook = on("on_pre_optimizer_step", lambda _, model: seen.append(gradient_of(model)))
        options |= {"chunk_tokens": 90, "max_steps": 4, "head_warmup": 0, "optim": "sgd", "bf16": False}
        trainer = train_on(device, backbone_of(dropout=dropout), tmp_path / name, hook, **options)
        trainer.train()
        assert not any(hasattr(module, "is_compiled") for module in trainer.model.modules())
        return torch.cat(seen)

    counters.clear()
    dropout = 0.2 if device == "cpu" else 0.0  # a GPU's eager dropout draws other masks
    compiled = gradients("compiled", dropout, torch_compile=True, memory_gb=0)
    assert 0 < counters["stats"]["unique_graphs"] <= 3
    assert relative_error(compiled, gradients("eager", dropout)) < 1e-4
    kept, replayed = (gradients(str(memory), 0.2, torch_compile=True, memory_gb=memory) for memory in (1, 0))
    assert relative_error(replayed, kept) < 1e-4


def test_workers_outlive_a_signal_to_the_whole_job_until_it_is_saved(tiny_backbone, tmp_path):
    others = set(multiprocessing.active_children())

    def signal_everyone(step, _):
        for process in (set(multiprocessing.active_children()) - others) if step == 3 else ():
            os.kill(process.pid, signal.SIGTERM)
            process.join(0.2)
            signal.raise_signal(signal.SIGTERM)

    trainer = train_on("cpu", tiny_backbone, tmp_path, on("on_step_begin", signal_everyone), dataloader_num_workers=1)
    with pytest.raises(SystemExit):
        trainer.train()
    assert (tmp_path / "checkpoint-3").is_dir()
    assert set(multiprocessing.active_children()) == others


@pytest.mark.parametrize("device", DEVICES)
def test_search_on_the_device_finds_what_the_cpu_finds(tiny_backbone, device):
    model = DenseRetriever.from_backbone(tiny_backbone, pooling="mean", passage_max_length=24)
    documents = list(as_documents([{"id": str(n), "text": text} for n, text in enumerate(TEXTS)], None))
    search = partial(retrieve, documents=documents, queries={"q": TEXTS[0][:30]}, top_k=40, split_long=True)
    expected = search(model).run["q"]
    assert search(model.to(device), precision="fp32").run["q"] == pytest.approx(expected, abs=1e-4)
    halved = search(model, precision="bf16")
    assert halved.settings["precision"] == "bf16" and halved.run["q"] == pytest.approx(expected, abs=0.02)
