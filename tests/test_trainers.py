import copy
import itertools
import math
import signal

import pytest
import torch
from plain import LOSSES, gradient_of, plain_step, relative_error
from tiny import make_model, make_texts
from transformers import Trainer, TrainerCallback, TrainingArguments

from cocondenser.corpora.pretraining import PretrainingData
from cocondenser.corpora.samplers import SAMPLERS
from cocondenser.corpora.sampling import BatchPlan
from cocondenser.modeling_cocondenser import InputError
from cocondenser.trainers import (
    CachedTrainingArguments,
    PretrainingTrainer,
    RetrievalEvaluationCallback,
    RetrieverTrainer,
)

TEXTS = make_texts(40)
ROWS = [{"query": text[:20], "positive": text, "negative": TEXTS[i - 1]} for i, text in enumerate(TEXTS)]


def trainer_for(objective, backbone, output, texts=TEXTS, callbacks=None, **options):
    torch.manual_seed(0)
    model = make_model(objective, backbone)
    defaults = {"batch_size": 8, "max_steps": 6, "learning_rate": 1e-3, "disable_tqdm": True, "use_cpu": True}
    args = CachedTrainingArguments(str(output), **defaults | options)
    data = PretrainingData.build(texts, model, SAMPLERS[objective](max_length=32))
    return PretrainingTrainer(model, args, train_dataset=data, callbacks=callbacks)


def weights_of(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def on(event, action):
    """A callback that calls `action(step, model)` at one event."""

    def hook(self, args, state, control, **kwargs):
        action(state.global_step, kwargs["model"])

    return [type("Hook", (TrainerCallback,), {event: hook})()]


def logged(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_optimiser_gets_the_plain_gradient_and_the_log_the_true_loss(tiny_backbone, tmp_path, accumulation):
    seen = []
    hook = on("on_pre_optimizer_step", lambda _, model: seen.append(gradient_of(model)))
    options = {"max_steps": 1, "max_grad_norm": 0, "gradient_accumulation_steps": accumulation, "chunk_tokens": 50}
    trainer = trainer_for("cocondenser", tiny_backbone, tmp_path, callbacks=hook, **options)
    batches = trainer.data.batches(trainer.plan, range(accumulation))
    terms, gradients = zip(*(plain_step(LOSSES["cocondenser"], trainer.model, batch) for batch in batches), strict=True)
    trainer.train()
    assert isinstance(trainer, Trainer)
    assert relative_error(seen[0], sum(gradients) / accumulation) < 1e-5
    for name in terms[0]:
        assert logged(trainer, name)[1] == pytest.approx(sum(term[name] for term in terms) / accumulation, rel=1e-5)
    assert logged(trainer, "loss")[1] == pytest.approx(
        sum(sum(term.values()) for term in terms) / accumulation, rel=1e-5
    )


def test_a_loss_scaler_is_applied_once(tiny_backbone, tmp_path):
    results = []
    for scaled in (False, True):
        trainer = trainer_for("cocondenser", tiny_backbone, tmp_path, optim="sgd", max_steps=2, max_grad_norm=0)
        if scaled:
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.train()
        results.append(weights_of(trainer.model))
    torch.testing.assert_close(*results)


def test_the_probe_is_logged_from_step_zero_and_rises(tiny_backbone, tmp_path):
    trainer = trainer_for(
        "crop", tiny_backbone, tmp_path, make_texts(400), max_steps=60, batch_size=32, learning_rate=3e-3
    )
    trainer.model.configure(pooling="mean")
    trainer.train()
    probe = logged(trainer, "eval_probe_mrr")
    assert probe[60] > probe[0] + 0.05
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_evaluation_gives_losses_and_no_gradients(tiny_backbone, tmp_path):
    trainer = trainer_for("cocondenser", tiny_backbone, tmp_path)
    metrics = trainer.evaluate()
    assert {"eval_loss", "eval_contrastive_loss", "eval_head_mlm_loss", "eval_encoder_mlm_loss"} < set(metrics)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


def test_new_heads_warm_up_before_the_backbone_moves(tiny_backbone, tmp_path):
    history = []
    hook = on("on_step_end", lambda _, model: history.append((weights_of(model.lm), weights_of(model.condenser_head))))
    trainer = trainer_for("cocondenser", tiny_backbone, tmp_path, callbacks=hook, head_warmup=0.5)
    backbone, head = weights_of(trainer.model.lm), weights_of(trainer.model.condenser_head)
    trainer.train()
    assert [torch.equal(lm, backbone) for lm, _ in history] == [True] * 3 + [False] * 3
    assert not torch.equal(history[0][1], head)
    assert trainer.model.settings.new_parameters == []

    trainer.save_model(tmp_path / "trained")
    history.clear()
    trainer = trainer_for("cocondenser", tmp_path / "trained", tmp_path / "again", callbacks=hook, head_warmup=0.5)
    backbone = weights_of(trainer.model.lm)
    trainer.train()
    assert not torch.equal(history[0][0], backbone)


def test_the_rate_is_flat_for_heads_then_rises_and_falls(tiny_backbone, tmp_path):
    options = {"max_steps": 12, "head_warmup": 2, "warmup_steps": 0.2, "logging_steps": 1, "learning_rate": 1.0e-3}
    trainer = trainer_for("condenser", tiny_backbone, tmp_path, **options)
    trainer.train()
    expected = [1, 1, 0.5, 1, *(n / 8 for n in range(8, 0, -1))]
    assert list(logged(trainer, "learning_rate").values()) == pytest.approx([1e-3 * factor for factor in expected])


def test_word_embeddings_can_have_their_own_rate(tiny_backbone, tmp_path):
    trainer = trainer_for("crop", tiny_backbone, tmp_path, max_steps=1, embedding_rate_factor=10)
    before = copy.deepcopy(trainer.model.encoder.embeddings)
    trainer.train()
    for table, rate in (("word_embeddings", 1e-2), ("position_embeddings", 1e-3)):
        change = getattr(trainer.model.encoder.embeddings, table).weight - getattr(before, table).weight
        assert change.abs().max().item() == pytest.approx(rate, rel=0.01)


@pytest.mark.parametrize("objective", SAMPLERS)
def test_three_steps_and_three_more_equal_six(backbone_of, tmp_path, objective):
    backbone, options = backbone_of(dropout=0.1), {"head_warmup": 4, "warmup_steps": 0.3, "chunk_tokens": 100}
    unbroken = trainer_for(objective, backbone, tmp_path / "unbroken", **options)
    unbroken.train()
    stop = on("on_step_end", lambda step, _: step == 3 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as stopped:
        trainer_for(objective, backbone, tmp_path / "broken", callbacks=stop, **options).train()
    assert stopped.value.code == 143
    assert [path.name for path in (tmp_path / "broken").iterdir()] == ["checkpoint-3"]
    resumed = trainer_for(objective, backbone, tmp_path / "broken", **options | {"chunk_tokens": None, "memory_gb": 0})
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


def test_ctrl_c_in_the_middle_of_a_step_abandons_it_and_saves_the_last(tiny_backbone, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    finished = []
    hook = on("on_step_end", lambda _, model: finished.append(weights_of(model)))
    trainer = trainer_for("cocondenser", tiny_backbone, tmp_path, callbacks=hook, chunk_tokens=20)
    losses, chunks = trainer.model.chunk_losses, []

    def interrupted(*arguments):
        if len(finished) == 2:
            chunks.append(signal.raise_signal(signal.SIGINT))
        return losses(*arguments)

    trainer.model.chunk_losses = interrupted
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert len(chunks) == 1
    assert torch.equal(weights_of(type(trainer.model).from_pretrained(tmp_path / "checkpoint-2")), finished[1])
    assert signal.getsignal(signal.SIGINT) is handler


def test_resuming_a_run_at_its_end_trains_no_further(tiny_backbone, tmp_path):
    first, second = (trainer_for("crop", tiny_backbone, tmp_path) for _ in range(2))
    first.train()
    assert second.train(resume_from_checkpoint=True).global_step == 6
    assert torch.equal(weights_of(first.model), weights_of(second.model))


def test_loader_workers_change_nothing(tiny_backbone, tmp_path):
    trainers = [trainer_for("cotmae", tiny_backbone, tmp_path, dataloader_num_workers=n, max_steps=12) for n in (0, 2)]
    for trainer in trainers:
        trainer.train()
    assert torch.equal(*(weights_of(trainer.model) for trainer in trainers))


def test_a_timed_run_saves_by_the_clock_and_resumes_its_schedule(tiny_backbone, tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("cocondenser.trainers.resumable.time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def five_minutes_pass(step, _):
        clock[0] += 300
        if step == 7 and clock[0] < 3000:
            signal.raise_signal(signal.SIGTERM)

    options = {"max_steps": -1, "max_minutes": 50, "logging_steps": 1, "save_total_limit": None}
    trainers = [
        trainer_for("crop", tiny_backbone, tmp_path, callbacks=on("on_step_begin", five_minutes_pass), **options)
        for _ in range(2)
    ]
    with pytest.raises(SystemExit):
        trainers[0].train()
    clock[0] += 10**6
    assert trainers[1].train(resume_from_checkpoint=True).global_step == 10
    assert list(logged(trainers[1], "learning_rate").values()) == pytest.approx([1e-4 * n for n in range(10, 0, -1)])
    saved = [0, *sorted(int(path.name.split("-")[1]) for path in tmp_path.iterdir()), 10]
    assert max(later - earlier for earlier, later in itertools.pairwise(saved)) <= 3


def test_two_checkpoints_and_the_best_are_kept_and_the_best_is_restored_with_its_head(tiny_backbone, tmp_path):
    history = {}
    hook = on("on_step_end", lambda step, model: history.update({step: weights_of(model)}))
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    worst = {"metric_for_best_model": "head_mlm_loss", "greater_is_better": True}
    trainer = trainer_for("condenser", tiny_backbone, tmp_path, callbacks=hook, **options, **worst)
    trainer.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-5", "checkpoint-6"]
    assert torch.equal(weights_of(trainer.model), history[1])


@pytest.mark.parametrize("max_steps", [4, 50])
def test_a_loss_that_stays_non_finite_stops_the_run_and_is_not_saved(tiny_backbone, tmp_path, max_steps):
    spoil = on("on_step_begin", lambda step, model: step == 2 and setattr(model.settings, "temperature", math.nan))
    trainer = trainer_for("crop", tiny_backbone, tmp_path, callbacks=spoil, save_steps=1, max_steps=max_steps)
    with pytest.raises(InputError, match="not finite"):
        trainer.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-1", "checkpoint-2"]


def test_one_non_finite_step_is_passed_over(tiny_backbone, tmp_path):
    spoil = on(
        "on_step_begin", lambda step, model: setattr(model.settings, "temperature", math.nan if step == 2 else 0.05)
    )
    trainer = trainer_for("crop", tiny_backbone, tmp_path, callbacks=spoil)
    assert trainer.train().global_step == 6
    assert weights_of(trainer.model).isfinite().all()


def test_a_full_disk_leaves_the_last_good_checkpoint(tiny_backbone, tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    unbroken = trainer_for("crop", tiny_backbone, tmp_path / "unbroken")
    unbroken.train()
    weights_size = (tmp_path / "unbroken/checkpoint-6/model.safetensors").stat().st_size
    for room in (weights_size // 2, weights_size + 1000):  # the weights fail, or the optimiser does
        output = tmp_path / str(room)
        fill = on(
            "on_step_end",
            lambda step, _, room=room: step == 4 and resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1])),
        )
        try:
            with pytest.raises(OSError, match="Earlier checkpoints are intact"):
                trainer_for("crop", tiny_backbone, output, callbacks=fill, save_steps=2).train()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert [path.name for path in output.iterdir()] == ["checkpoint-2"]
        resumed = trainer_for("crop", tiny_backbone, output)
        resumed.train(resume_from_checkpoint=True)
        assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))


def test_a_stream_resumes_exactly_and_may_end_early(tiny_backbone, tmp_path):
    unbroken = trainer_for("cocondenser", tiny_backbone, tmp_path / "unbroken", iter(TEXTS))
    assert unbroken.train().global_step == 4
    stop = on("on_step_end", lambda step, _: step == 2 and signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        trainer_for("cocondenser", tiny_backbone, tmp_path, iter(TEXTS), callbacks=stop).train()
    resumed = trainer_for("cocondenser", tiny_backbone, tmp_path, iter(TEXTS))
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
    with pytest.raises(InputError, match="before it filled one batch"):
        trainer_for("crop", tiny_backbone, tmp_path, iter(TEXTS[:3])).train()
    with pytest.raises(InputError, match="--max-steps"):
        trainer_for("crop", tiny_backbone, tmp_path, iter(TEXTS), max_steps=-1)


def test_accumulation_is_not_taken_for_a_larger_batch(tiny_backbone, tmp_path):
    with pytest.raises(InputError, match="gradient cache"):
        trainer_for("crop", tiny_backbone, tmp_path, batch_size=16, gradient_accumulation_steps=16)


@pytest.mark.parametrize(
    "option", [{"fsdp": True}, {"deepspeed": "zero.json"}, {"torch_compile_mode": "reduce-overhead"}, {"fp16": True}]
)
def test_what_cannot_be_served_exactly_is_refused(tiny_backbone, tmp_path, option):
    with pytest.raises(InputError, match=next(iter(option))):
        trainer_for("crop", tiny_backbone, tmp_path, **option)


def test_data_parallel_and_unconnected_processes_are_refused(tiny_backbone, tmp_path, monkeypatch):
    trainer = trainer_for("crop", tiny_backbone, tmp_path)
    with pytest.raises(InputError, match="unwrapped"):
        PretrainingTrainer(torch.nn.DataParallel(trainer.model), trainer.args, train_dataset=trainer.data)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="not connected"):
        PretrainingTrainer(trainer.model, trainer.args, train_dataset=trainer.data)


@pytest.mark.parametrize("option", [{"bf16": True}, {"gradient_checkpointing": True}])
def test_bf16_and_activation_checkpointing_train_like_fp32(tiny_backbone, tmp_path, option):
    losses = []
    for options in ({}, option):
        trainer = trainer_for("cocondenser", tiny_backbone, tmp_path, **options)
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert losses[1] != losses[0] if "bf16" in option else trainer.model.recompute_layers


def test_stock_arguments_and_plain_lists_are_enough(tiny_backbone, tmp_path):
    args = TrainingArguments(str(tmp_path), per_device_train_batch_size=16, num_train_epochs=2, save_strategy="epoch")
    assert (
        PretrainingTrainer(make_model("condenser", tiny_backbone), args, train_dataset=TEXTS).train().global_step == 4
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint-2", "checkpoint-4"]
    assert not list(tmp_path.rglob("training_args.bin"))
    assert args.max_steps == -1


def test_the_retriever_trainer_learns_and_reports_retrieval_measures(tiny_backbone, tmp_path, tiny_collection):
    args = CachedTrainingArguments(str(tmp_path), batch_size=20, max_steps=30, learning_rate=3e-3, disable_tqdm=True)
    measures = RetrievalEvaluationCallback.from_collection(tiny_collection, "train")
    model = make_model("crop", tiny_backbone, pooling="mean")
    trainer = RetrieverTrainer(model, args, train_dataset=ROWS, eval_dataset=ROWS[:10], callbacks=[measures])
    batch = next(trainer.data.batches(BatchPlan(20, args.seed), [0]))
    expected, _ = plain_step(LOSSES["ict"], model, batch)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert logged(trainer, "contrastive_loss")[1] == pytest.approx(expected["contrastive_loss"], rel=1e-5)
    assert trainer.evaluate()["eval_loss"] < before / 2
    assert logged(trainer, "eval_nDCG@10")[30] > logged(trainer, "eval_nDCG@10")[0]
