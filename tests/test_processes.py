import json

import pytest
import torch
from launching import ROOT, free_port, ranks, run_all
from plain import LOSSES, plain_step, relative_error
from plain_rankers import losses, make_ranker
from test_trainers import trainer_for, weights_of
from tiny import stored_weights
from two_processes import (
    CACHE_CASES,
    RANKER_CASES,
    TRAINER_CASES,
    shared_positives_case,
    trainer_case,
    two_rounds_case,
    whole_batch,
)

from cocondenser.cli import main


@pytest.fixture(scope="module")
def work(tmp_path_factory, tiny_backbone, tiny_collection):
    folder = tmp_path_factory.mktemp("two")
    run_all([[ROOT / "tests/two_processes.py", tiny_backbone, tiny_collection, folder]] * 2, ranks(2), folder / "log")
    return folder


@pytest.fixture(scope="module")
def seen(work):
    return [torch.load(work / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize(("objective", "memory"), CACHE_CASES)
def test_two_processes_equal_plain_autograd_on_the_joined_batch(seen, tiny_backbone, objective, memory):
    expected_terms, expected = plain_step(LOSSES[objective], *whole_batch(objective, tiny_backbone))
    (first_terms, first), (second_terms, second) = (own[objective, memory] for own in seen)
    assert torch.equal(first, second)
    assert relative_error(first, expected) < 1e-5
    assert {name: term + second_terms[name] for name, term in first_terms.items()} == pytest.approx(
        expected_terms, rel=1e-5
    )


@pytest.mark.parametrize(("ranker", "tuning", "loss"), RANKER_CASES)
def test_two_processes_give_each_ranker_its_plain_gradient(seen, tiny_backbone, ranker, tuning, loss):
    _, expected = plain_step(
        losses, make_ranker(ranker, tiny_backbone, tuning, loss=loss, passage_max_length=100), None
    )
    assert all(relative_error(own[ranker, tuning, loss], expected) < 1e-5 for own in seen)


def test_both_processes_repeat_a_step_for_which_one_lacked_memory(seen):
    for own in seen:
        (losses_seen, change), (expected_losses, expected) = own["short of memory"], own["accumulated"]
        assert losses_seen == expected_losses and torch.equal(change, expected)


def test_two_processes_mine_and_train_two_rounds_like_one(seen, work, tiny_backbone, tiny_collection, tmp_path):
    alone = two_rounds_case(tiny_backbone, tiny_collection, tmp_path)
    assert seen[0]["two rounds"] == seen[1]["two rounds"] == alone.development
    mined = [
        {p.name: p.read_text() for p in root.glob("searches/round-2/*.json")} for root in (tmp_path, work / "rounds")
    ]
    assert mined[0] == mined[1] and len(mined[0]) == 8


@pytest.mark.parametrize("name", TRAINER_CASES)
def test_two_processes_train_like_one_with_one_all_reduce_per_update(seen, tiny_backbone, tmp_path, name):
    logged, change = trainer_case(name, tiny_backbone, tmp_path)
    for own in seen:
        assert own[name][0] == pytest.approx(logged, rel=1e-5)
        assert relative_error(own[name][1], change) < 1e-3  # the change is tiny beside the weights that it rounds into
        assert own[name, "reductions"] == len(logged)


def test_true_matches_on_another_process_are_no_negatives(seen, tiny_backbone, tmp_path):
    assert seen[0]["shared positives"] == pytest.approx(shared_positives_case(tiny_backbone, tmp_path), rel=1e-4)


def test_a_stream_that_ends_on_one_process_ends_the_run_on_both(seen):
    assert [own["short stream"] for own in seen] == [3, 3]


def test_a_signal_to_one_process_saves_and_stops_both_and_one_can_resume(seen, work, tiny_backbone, tmp_path):
    assert [own["signal"] for own in seen] == [143, 143]
    assert [path.name for path in (work / "signal").iterdir()] == ["checkpoint-3"]
    resumed, unbroken = (trainer_for("cocondenser", tiny_backbone, output) for output in (work / "signal", tmp_path))
    resumed.train(resume_from_checkpoint=True)
    unbroken.train()
    assert relative_error(weights_of(resumed.model), weights_of(unbroken.model)) < 1e-4


@pytest.mark.parametrize("machines", [1, 2])
def test_accelerate_launch_with_a_shipped_config_matches_one_process(
    tiny_backbone, tiny_collection, tmp_path, machines
):
    options = [
        "--model",
        tiny_backbone,
        "--corpus",
        tiny_collection,
        "--max-steps",
        5,
        "--batch-size",
        9,
        "--optim",
        "sgd",
    ]
    options = [*map(str, options), "--learning-rate", "0.1", "--json", "--output"]
    assert main(["pretrain", *options, str(tmp_path / "one")]) == 0

    config = ROOT / "examples/accelerate" / ("cpu.yaml" if machines == 1 else "multi_node.yaml")
    launch = ["-m", "accelerate.commands.launch", "--config_file", config, "--main_process_ip", "127.0.0.1"]
    launch += ["--main_process_port", free_port()]
    on_cpus = ["--num_processes", 2, "--mixed_precision", "no"] if machines == 2 else []
    script = [ROOT / "examples/pretrain.py", *options, tmp_path / "two"]
    run_all(
        [[*launch, *on_cpus, "--machine_rank", rank, *script] for rank in range(machines)],
        [{}] * machines,
        tmp_path / "log",
    )

    log = (tmp_path / "log").read_text()
    assert "on 2 processes" in log
    assert json.loads(next(line for line in log.splitlines() if line.startswith("{")))["steps"] == 5
    assert relative_error(stored_weights(tmp_path / "two"), stored_weights(tmp_path / "one")) < 1e-6
