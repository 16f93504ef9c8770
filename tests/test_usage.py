"""Help and usage errors come without the imports that take seconds."""

import json
import subprocess
import sys
from dataclasses import fields
from importlib import import_module
from typing import Any

import pytest

from cocondenser.recipes import declared, plans

COMMANDS = (
    "demo pretrain convert finetune mine rerank protocol adapt index search encode evaluate compare card push export"
)
PRETRAIN = "pretrain --model . --corpus rows.jsonl --output out"
FINETUNE = "finetune --model . --data . --output out"
PROTOCOL = "protocol --model . --data . --output out"
MISTAKES = {
    "": "COMMAND",
    "finetune --model m": "required",
    "search --index . --query q --typo": "--typo",
    f"{PRETRAIN} --save-stepz 3": "Did you mean --save-steps?",
    f"{PRETRAIN} --save-steps often": "takes a number",
    f"{PRETRAIN} --save-steps inf": "takes a number",
    f"{PRETRAIN} --batch-size 0": "at least 1",
    f"{PRETRAIN} --learning-rate nan": "above 0",
    f"{PRETRAIN} --max-minutes 0": "above 0",
    f"{PRETRAIN} --seed -1": "at least 0",
    f"{PRETRAIN} --dropout 2": "below 1",
    f"{PRETRAIN} --deepspeed zero.json": "is not supported",
    f"{PRETRAIN} --objective foo": "invalid choice",
    f"{PRETRAIN} --objective crop --mask-rate 0.1": "not an option of the crop objective",
    f"{PRETRAIN} --pooling max": "cls or mean",
    f"{PRETRAIN} --columns text": "--columns is not an option",
    f"{PRETRAIN} --config nothing": "no such preset",
    f"{PRETRAIN} --config typo.yaml": "Did you mean --learning-rate?",
    f"{PRETRAIN} --general-corpus rows.jsonl": "two stages",
    f"{PRETRAIN} --hub-version v1.0.0": "without --push-to-hub",
    f"{PRETRAIN} --push-to-hub": "needs --hub-model-id",
    f"{PRETRAIN} --corpus row.jsonl": "Did you mean rows.jsonl?",
    f"{PRETRAIN} --corpus shards/*.jsonl": "nothing matches",
    f"{PRETRAIN} --model ./missing": "no such model folder",
    f"{FINETUNE} --lora-rnak 4": "Did you mean --lora-rank?",
    f"{FINETUNE} --tuning lora,prefx": "prefx is unknown",
    f"{FINETUNE} --config number.yaml": "--tuning 5 is unknown",
    f"{FINETUNE} --negatives -1": "at least 0",
    f"{FINETUNE} --mining-depth 0": "above 0",
    f"{FINETUNE} --corpus rows.jsonl": "go with --train",
    f"{FINETUNE} --rounds 2 --ranker colbert": "--rounds needs",
    f"{FINETUNE} --rounds 2 --loss distill": "give a --teacher",
    f"{FINETUNE} --teacher . --loss triplet": "no effect",
    f"{FINETUNE} --tuning query-only --max-length 64": "would change the passage vectors",
    f"{PROTOCOL} --run missing.trec": "no such file",
    "rerank --model . --run missing.trec --data . --output out": "no such file",
    f"{PROTOCOL} --folds 2": "at least 3 folds",
    f"{PROTOCOL} --max-steps 5": "does not apply",
    f"{PROTOCOL} --tunings full lorra": "lorra is unknown",
    "convert --model . --output out --skip-form 6": "Did you mean --skip-from?",
    "mine --model bm25 --data . --output out.tsv": ".jsonl",
    "mine --model bm25 --data . --output out.jsonl --depth 5": "cannot be drawn",
    "rerank --model . --run rows.jsonl --corpus rows.jsonl --output out": "--queries",
    "adapt --output out": "--corpus",
    "adapt --corpus rows.jsonl --output out --strength 11": "from 0 to 10",
    "index --model . --corpus missing --output out": "no such file",
    "compare rows.jsonl missing --qrels rows.jsonl": "no such file",
    f"{PRETRAIN} --license apache": "such as apache-2.0",
    "adapt --corpus rows.jsonl --output out --license apache": "such as apache-2.0",
    "card . --baseline bm25": "go with --evaluate",
    "card missing": "no such model folder",
    "card .": "holds no model",
    "export --model ./missing --output out": "no such model folder",
}
VALID = [
    f"{PRETRAIN} --bf16 --save-steps 0.1 --report-to none --lr-scheduler-type cosine --mask-rate 0.2 --hold-out false",
    f"{PRETRAIN} --config cotmae --strategies near,random --corpus *.jsonl",
    f"{PRETRAIN} --config condenser-then-cocondenser-msmarco --general-corpus .:config:split",
    f"{PRETRAIN} --model my-org/model --corpus my-org/data@v1::test",
    f"{FINETUNE} --config finetune-cocondenser-nq --max-length 64 --similar-batches --lora-rank 4",
    f"{PROTOCOL} --tunings prefix,ss-lora --folds 3 --seed 1",
]
SCRIPT = """
import contextlib, io, json, sys

class WantsSlowImport(BaseException):
    pass

class Guard:
    def find_spec(self, name, *rest):
        if name in ("torch", "transformers.utils"):
            raise WantsSlowImport

sys.meta_path.insert(0, Guard())
from cocondenser.cli import main

outcomes = {}
for line in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        except WantsSlowImport:
            status = "starts"
    outcomes[line] = status, errors.getvalue()
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each command's status and messages, in a process that stops it at the import of torch or transformers."""
    folder = tmp_path_factory.mktemp("usage")
    (folder / "rows.jsonl").touch()
    (folder / "typo.yaml").write_text("learning_rat: 1e-4")
    (folder / "number.yaml").write_text("tuning: 5")
    lines = [*MISTAKES, *VALID, *(f"{command} --help" for command in ["", *COMMANDS.split()])]
    done = subprocess.run([sys.executable, "-c", SCRIPT, *lines], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_help_needs_no_torch(outcomes):
    assert {status for line, (status, _) in outcomes.items() if line.endswith("--help")} == {0}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_named_without_torch(outcomes, line):
    status, message = outcomes[line]
    assert status == 2 and MISTAKES[line] in message


@pytest.mark.parametrize("line", VALID)
def test_a_valid_command_gets_as_far_as_importing_torch(outcomes, line):
    assert outcomes[line] == ["starts", ""]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("cocondenser.trainers.arguments", "CachedTrainingArguments"),
        ("cocondenser.trainers.tuning", "TuningOptions"),
        ("cocondenser.corpora.finetuning", "Sampling"),
        *(("cocondenser.corpora.samplers", name) for name in plans.OBJECTIVES.values()),
    ],
)
def test_the_fields_read_from_source_are_those_of_the_class(module, name):
    real = {field.name: field.type for field in fields(getattr(import_module(module), name))}
    read = declared.read_fields(module, name)
    assert read.keys() == real.keys()
    assert all(hint in (Any, real[field]) for field, hint in read.items())


def test_a_class_with_a_base_in_another_file_is_imported(monkeypatch, tmp_path):
    (tmp_path / "parted").mkdir()
    (tmp_path / "parted/__init__.py").write_text("from dataclasses import *\n@dataclass\nclass Base:\n    a: int")
    (tmp_path / "parted/more.py").write_text("from . import *\n@dataclass\nclass More(Base):\n    b: int")
    monkeypatch.syspath_prepend(tmp_path)
    assert [field.name for field in fields(declared.declared("parted.more", "More"))] == ["a", "b"]


def test_the_choices_are_those_that_training_has():
    from cocondenser.corpora.samplers import SAMPLERS

    assert {objective: sampler.__name__ for objective, sampler in SAMPLERS.items()} == plans.OBJECTIVES
