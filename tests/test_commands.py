import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch
from filelock import FileLock
from folders import contents
from tiny import make_texts, stored_weights

from cocondenser.cli import main
from cocondenser.modeling_cocondenser import CoCondenserForPretraining, DenseRetriever, InputError
from cocondenser.recipes import demonstration, finetune, pretrain
from cocondenser.recipes.options import preset_names, read_config
from cocondenser.recipes.plans import OBJECTIVES


@pytest.fixture
def pretraining(tiny_backbone, tiny_collection, tmp_path):
    return [
        "pretrain",
        "--model",
        tiny_backbone,
        "--corpus",
        tiny_collection,
        "--output",
        tmp_path / "out",
        "--max-steps",
        2,
    ]


def test_from_raw_text_to_a_search(run, pretraining, tiny_backbone, tiny_collection, tmp_path):
    def quality(model):
        return run("evaluate", "--model", model, "--data", tiny_collection)["metrics"]["nDCG@10"]

    result = run(*pretraining, "--max-steps", 80)
    assert result["after"]["contrastive_loss"] < result["before"]["contrastive_loss"]
    assert result["counts"] | {"tokens": 0} == {"documents": 60, "skipped": 0, "held_out": 4, "tokens": 0}
    tuned = run(
        "finetune",
        "--model",
        tmp_path / "out",
        "--data",
        tiny_collection,
        "--output",
        tmp_path / "tuned",
        "--negatives",
        2,
    )
    assert (tuned["steps"], tuned["counts"]["queries"]) == (3, 36)
    assert quality(tmp_path / "tuned") > quality(tiny_backbone) + 0.2
    run("index", "--model", tmp_path / "tuned", "--corpus", tiny_collection, "--output", tmp_path / "index")
    assert run("search", "--index", tmp_path / "index", "--query", make_texts(60)[7])["hits"][0]["id"] == "d7"


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_every_objective_trains_a_model_that_retrieves(run, pretraining, tiny_backbone, tmp_path, objective):
    assert run(*pretraining, "--objective", objective)["steps"] == 2
    trained, start = (DenseRetriever.from_backbone(folder) for folder in (tmp_path / "out", tiny_backbone))
    assert trained.passage_fingerprint() != start.passage_fingerprint()


def test_a_finished_run_does_nothing_and_a_changed_one_is_refused(run, pretraining, backbone_of, tmp_path):
    result = run(*pretraining)
    before = contents(tmp_path)
    assert run(*pretraining, "--save-steps", 7) == result
    other_corpus = tmp_path.with_name("other.txt")
    other_corpus.write_text("\n".join(make_texts(60, seed=1)))
    changes = {
        "data": ["--corpus", other_corpus],
        "model": ["--model", backbone_of(num_hidden_layers=2)],
        "learning_rate": ["--learning-rate", 0.5],
        "mask_rate": ["--mask-rate=0.4"],
        "objective": ["--objective", "ict"],
    }
    for name, change in changes.items():
        assert f"whose {name} differs" in run(*pretraining, *change, status=2)
    assert contents(tmp_path) == before


def test_the_run_record_repeats_the_run(run, pretraining, tiny_backbone, tiny_collection, tmp_path):
    run(*pretraining, "--short-span-rate", 0.5, "--query-span-rate", 0.5, "--seed", 3)
    record = (tmp_path / "out/run.json").read_text()
    assert str(tmp_path.parent) not in record
    options = {
        name: value for name, value in json.loads(record)["identity"].items() if name not in ("job", "model", "data")
    }
    pretrain(tiny_backbone, tiny_collection, tmp_path / "again", **options)
    assert torch.equal(stored_weights(tmp_path / "again"), stored_weights(tmp_path / "out"))


@pytest.mark.parametrize("name", ["thesis.txt", "run.json"])
def test_a_folder_with_other_work_is_left_alone(run, pretraining, tmp_path, name):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("mine")
    assert "holds other work" in run(*pretraining, status=2)
    assert contents(tmp_path) == {f"out/{name}": b"mine"}


def test_a_folder_in_use_is_refused(run, pretraining, tmp_path):
    with FileLock(tmp_path / "out/.run.lock"):
        assert "Another run" in run(*pretraining, status=2)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--corpus", "./missing.jsonl"], "missing.jsonl"),
        (["--model", "./missing"], "no such model folder"),
        (["--skip-from", 14], "the encoder has 3 layers"),
        (["--max-length", 9999], "max_length=9999"),
        (["--save-minutes", 0], "save_minutes"),
        (["--batch-size", 1], "no negatives"),
        (["--sav-steps", 5], "Did you mean --save-steps?"),
        (["--save-steps", "often"], "--save-steps takes a number"),
        (["--mask-rate", 15], "between 0 and 1"),
        (["--lr-scheduler-type", "zigzag"], "zigzag"),
        (["--report-to", "tensorbored"], "not installed"),
        (["--config", "nothing"], "no such preset"),
        (["stray"], "Unexpected argument"),
        (["--config", "cocondenser-msmarco"], "MS MARCO's documents"),
        (["--config", "condenser-then-cocondenser-msmarco"], "like passages"),
        (["--config", "condenser"], "only 60 documents"),
    ],
)
def test_a_mistake_gets_one_line_and_does_not_block_its_correction(run, pretraining, mistake, message):
    assert message in run(*pretraining, *mistake, status=2)
    assert run(*pretraining)["steps"] == 2


def test_an_empty_corpus_is_refused_and_a_small_one_trains(run, pretraining, tmp_path):
    corpus = tmp_path / "corpus.txt"
    corpus.write_text("\n\n")
    assert "corpus.txt" in run(*pretraining, "--corpus", corpus, status=2)
    corpus.write_text("\n".join(make_texts(3)))
    assert run(*pretraining[:-2], "--corpus", corpus)["steps"] == 40


@pytest.mark.parametrize("preset", [name for name in preset_names() if not name.startswith(("finetune", "protocol"))])
def test_presets_run_in_miniature_with_the_papers_scoring(run, pretraining, backbone_of, tmp_path, preset):
    model = backbone_of(max_position_embeddings=300)
    run(*pretraining, "--model", model, "--config", preset, "--any-corpus", "--batch-size", 8)
    identity = json.loads((tmp_path / "out/run.json").read_text())["identity"]
    for name, value in read_config(preset).items():
        if name not in ("paper_corpus", "first_stage", "batch_size", "max_steps", "num_train_epochs"):
            assert identity[name] == value
    assert (identity["similarity"], identity["normalize"], identity["head_warmup"]) == ("dot", False, 0)


def test_the_second_stage_starts_from_the_firsts_head(tiny_backbone, tiny_collection, tmp_path):
    options = {"config": "condenser-then-cocondenser-msmarco", "any_corpus": True, "max_steps": 1, "batch_size": 8}
    pretrain(tiny_backbone, tiny_collection, tmp_path / "out", general_corpus=make_texts(30, seed=5), **options)
    first, second = (CoCondenserForPretraining.from_backbone(tmp_path / name) for name in ("out-stage-1", "out"))
    torch.testing.assert_close(first.condenser_head.state_dict(), second.condenser_head.state_dict(), atol=2e-4, rtol=0)
    assert json.loads((tmp_path / "out-stage-1/run.json").read_text())["result"]["counts"]["documents"] == 30


def test_a_yaml_file_gives_options_and_flags_override_it(run, pretraining, tmp_path):
    (tmp_path / "mine.yaml").write_text("learning-rate: 3e-4\nnum_train_epochs: 9\nobjective: crop\n")
    assert run(*pretraining, "--config", tmp_path / "mine.yaml")["steps"] == 2
    identity = json.loads((tmp_path / "out/run.json").read_text())["identity"]
    assert (identity["learning_rate"], identity["objective"]) == (3e-4, "crop")


def test_a_bad_training_row_is_named_before_training(tiny_backbone, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"query": "a", "pos": ["b"]}\n{"query": "c", "pos": ["d"], "neg": [""]}\n')
    with pytest.raises(InputError, match=r"rows\.jsonl.*2"):
        finetune(tiny_backbone, train=tmp_path / "rows.jsonl", output=tmp_path / "out")


def test_the_demo_in_miniature(run, tiny_backbone, tmp_path, monkeypatch):
    for name, value in {
        "MODEL": str(tiny_backbone),
        "PRETRAINING": {"max_steps": 2},
        "FINETUNING": {"max_steps": 2},
    }.items():
        monkeypatch.setattr(demonstration, name, value)
    result = run("demo", "--output", tmp_path)
    assert list(result["metrics"]) == ["as downloaded", "+ pre-training", "+ fine-tuning", "BM25"]
    assert result["metrics"]["BM25"]["nDCG@10"] > 0.3 > result["metrics"]["as downloaded"]["nDCG@10"]
    found = run("search", "--index", result["index"], "--query", result["query"], "--top-k", 3)
    assert [hit["id"] for hit in result["hits"]] == [hit["id"] for hit in found["hits"]]


def test_a_run_ends_with_its_last_loss_and_a_command_that_works(pretraining, tiny_collection, tmp_path, capsys):
    def follow(words, **places):
        assert main([str(places.get(word, word)) for word in words]) == 0
        printed = capsys.readouterr()
        return shlex.split(printed.out.splitlines()[-1].removeprefix("Try: cocondenser")), printed.err

    suggested, messages = follow([*pretraining, "--logging-steps", 1])
    log = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    last_loss = [entry["loss"] for entry in log if "loss" in entry][-1]
    assert messages.rstrip().endswith(f"step 2, loss {last_loss:.3f}")
    suggested, _ = follow([*suggested, "--max-steps", 1], BEIR_DIR=tiny_collection, DIR=tmp_path / "my model")
    follow(suggested, PATH=tiny_collection, DIR=tmp_path / "index")
    assert (tmp_path / "index/index.json").is_file()


def test_a_reader_that_stops_early_causes_no_error_message(tmp_path):
    (tmp_path / "qrels").write_text("q 0 d 1\n")
    (tmp_path / "run").write_text("q Q0 d 1 1.0 name\n")
    reading, writing = os.pipe()
    os.close(reading)
    script = "import sys; from cocondenser.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "evaluate", "--run", "run", "--qrels", "qrels", "--json"]
    done = subprocess.run(command, cwd=tmp_path, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_copies_of_one_document_are_refused(tiny_backbone, tmp_path):
    with pytest.raises(InputError, match="one distinct document"):
        pretrain(tiny_backbone, make_texts(1) * 500, tmp_path, objective="crop")


def test_a_tuned_embedder_is_compared_with_itself_as_it_was(tiny_backbone, tiny_collection, tmp_path, caplog):
    tuned = pretrain(tiny_backbone, tiny_collection, tmp_path / "tuned", objective="crop", max_steps=20)
    result = pretrain(
        tuned.output, tiny_collection, tmp_path / "out", objective="retromae", max_steps=2, max_length=130
    )
    assert result.before["probe_mrr"] == tuned.after["probe_mrr"]
    assert "already a retriever" in caplog.text


@pytest.mark.parametrize("objective", ["cocondenser", "crop"])
def test_a_time_limit_too_short_for_one_step_still_trains_the_backbone(
    tiny_backbone, tiny_collection, tmp_path, objective
):
    result = pretrain(tiny_backbone, tiny_collection, tmp_path, objective=objective, max_minutes=1e-6)
    trained, start = (
        DenseRetriever.from_backbone(m).encoder.embeddings.LayerNorm.bias for m in (tmp_path, tiny_backbone)
    )
    assert result.steps <= 3
    assert (trained - start).abs().max() > 1e-4
