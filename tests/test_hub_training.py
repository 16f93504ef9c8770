"""`push_to_hub` during training."""

import math
import shutil
import signal
import threading

import pytest
import torch
from every_class import build, trainer_for
from huggingface_hub import ModelCard, snapshot_download
from standalone import outputs_of
from tiny import stored_weights
from transformers import AutoModel, TrainerCallback

from cocondenser.modeling_cocondenser import InputError
from cocondenser.recipes import finetune, pretrain
from cocondenser.trainers.cached import CachedTrainer

REPOSITORY = "my-org/model"
PUSHING = {"push_to_hub": True, "hub_model_id": REPOSITORY}


@pytest.fixture
def trained_steps(monkeypatch):
    """The steps that were computed. The step whose number is `stop_at` meets a SIGTERM."""

    class Steps(list):
        stop_at = None

    steps, training_step = Steps(), CachedTrainer.training_step

    def counted(trainer, *arguments):
        if trainer.state.global_step + 1 == steps.stop_at:
            steps.stop_at = None
            signal.raise_signal(signal.SIGTERM)
        loss = training_step(trainer, *arguments)
        steps.append(trainer.state.global_step + 1)
        return loss

    monkeypatch.setattr(CachedTrainer, "training_step", counted)
    return steps


@pytest.mark.parametrize(("job", "options"), [(pretrain, {}), (finetune, {"tuning": "lora"})])
def test_a_stopped_run_resumes_from_the_hub_on_another_machine(
    hub, trained_steps, tiny_backbone, tiny_collection, tmp_path, job, options
):
    def run(machine, **more):
        return job(tiny_backbone, tiny_collection, tmp_path / machine, max_steps=4, batch_size=4, **options, **more)

    run("uninterrupted")
    trained_steps.stop_at = 3
    with pytest.raises(SystemExit):
        run("first", **PUSHING, hub_version="v1.0.0")
    repository = hub.repositories[REPOSITORY]
    (branch,) = repository.branches.keys() - {"main"}
    assert repository.private and not repository.tags and "config.json" not in repository.files("main")
    assert "How this model was trained was not recorded" not in repository.files(branch)["README.md"].decode()
    midway = AutoModel.from_pretrained(REPOSITORY, revision=branch, trust_remote_code=True)
    assert type(midway).__module__.startswith("transformers_modules") and all(map(math.isfinite, outputs_of(midway)))

    trained_steps.clear()
    result = run("second", **PUSHING, hub_version="v1.0.0", license="mit")
    assert trained_steps == [3, 4]
    assert torch.equal(stored_weights(tmp_path / "second"), stored_weights(tmp_path / "uninterrupted"))
    files = repository.files("v1.0.0")
    assert result.pushed_to == f"{hub.url}/{REPOSITORY}/tree/v1.0.0"
    assert files["model.safetensors"] == (tmp_path / "second/model.safetensors").read_bytes()
    assert not [name for name in files if "state" in name or "optimizer" in name or name.startswith("tuning")]
    assert ModelCard(files["README.md"].decode()).data.license == "mit"


def test_another_run_neither_resumes_nor_replaces_a_checkpoint(
    hub, trained_steps, tiny_backbone, tiny_collection, tmp_path
):
    for seed in (1, 2):
        pretrain(tiny_backbone, tiny_collection, tmp_path / str(seed), max_steps=1, batch_size=4, seed=seed, **PUSHING)
    assert trained_steps == [1, 1] and len(hub.repositories[REPOSITORY].branches) == 3


@pytest.mark.parametrize(("route", "action"), [(".", 401), ("/commit/", 500), (".", "drop")])
def test_a_failing_hub_never_ends_a_run_and_the_same_command_pushes_later(
    hub, trained_steps, tiny_backbone, tiny_collection, tmp_path, caplog, route, action
):
    def run():
        options = {"max_steps": 2, "save_steps": 1, "batch_size": 4, "hub_version": "v1.0.0", **PUSHING}
        return pretrain(tiny_backbone, tiny_collection, tmp_path / "out", hold_out=False, **options)

    fault = hub.fail(route, action, times=math.inf)
    assert (run().pushed_to, trained_steps) == (None, [1, 2])
    assert "checkpoint-2 is not pushed" in caplog.text and "cocondenser push" in caplog.text
    assert sorted(path.name for path in (tmp_path / "out").iterdir() if path.is_dir()) == [
        "checkpoint-1",
        "checkpoint-2",
    ]
    fault.times = 0
    assert run().pushed_to and trained_steps == [1, 2]
    stored = hub.repositories[REPOSITORY].files("v1.0.0")["model.safetensors"]
    assert stored == (tmp_path / "out/model.safetensors").read_bytes()


@pytest.mark.parametrize(("strategy", "commits"), [("every_save", 2), ("all_checkpoints", 4), ("end", 0)])
def test_training_does_not_wait_for_an_upload(hub, tiny_backbone, tmp_path, strategy, commits):
    uploading, trained = threading.Event(), threading.Event()

    class Pace(TrainerCallback):
        def on_save(self, *arguments, **kwargs):
            assert strategy == "end" or uploading.wait(30)

        def on_train_end(self, *arguments, **kwargs):
            trained.set()

    hub.fail("validate-yaml", lambda: (uploading.set(), trained.wait(30)))
    saving = {"max_steps": 4, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = trainer_for(
        build("dense", tiny_backbone), tmp_path / "out", [Pace()], hub_strategy=strategy, **saving, **PUSHING
    )
    trainer.train()
    repository = hub.repositories[REPOSITORY]
    assert len(repository.commits) == 1 + commits
    if commits:
        newest = (tmp_path / "out/checkpoint-4/model.safetensors").read_bytes()
        assert repository.files("last-checkpoint")["model.safetensors"] == newest
    trainer.save_model()
    assert repository.files("main")["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()
    assert trainer.push_to_hub(revision="trial", version="v0.1").commit == repository.branches["trial"]


@pytest.mark.parametrize(("best_step", "by_hand"), [(1, False), (1, True), (2, True)])
def test_the_best_weights_travel_with_a_checkpoint(hub, trained_steps, tiny_backbone, tmp_path, best_step, by_hand):
    class Judge(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_loss"] = float(state.global_step != best_step)

    def trainer(machine, **options):
        steps = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "max_steps": 3}
        model = build("dense", tiny_backbone)
        made = trainer_for(model, tmp_path / machine, [Judge()], load_best_model_at_end=True, **steps, **options)
        if not by_hand:
            made.describe(made.recorded_stage(), {"job": "this one"})
        return made

    trained_steps.stop_at = 3
    with pytest.raises(SystemExit):
        trainer("first", **PUSHING).train()
    best = stored_weights(tmp_path / f"first/checkpoint-{best_step}")
    shutil.rmtree(tmp_path / "first")
    trained_steps.clear()
    second = trainer("second", **{} if by_hand else PUSHING)
    second.train(resume_from_checkpoint=snapshot_download(REPOSITORY, revision="last-checkpoint") if by_hand else True)
    second.save_model(tmp_path / "final")
    assert trained_steps == [3] and torch.equal(stored_weights(tmp_path / "final"), best)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"push_to_hub": True}, "--hub-model-id"),
        ({"hub_model_id": REPOSITORY}, "--push-to-hub"),
        (PUSHING | {"hub_version": "latest"}, "v1.0.0"),
        ({"license": "mine"}, "--license"),
    ],
)
def test_a_mistake_in_the_hub_options_is_refused_before_training(
    hub, tiny_backbone, tiny_collection, tmp_path, options, message
):
    with pytest.raises(InputError, match=message):
        pretrain(tiny_backbone, tiny_collection, tmp_path / "out", **options)
    assert not hub.requests and not (tmp_path / "out").exists()
