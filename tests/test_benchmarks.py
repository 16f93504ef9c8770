"""The speed benchmark runs, and its baseline does the same work as ours. No time is asserted."""

import json
import subprocess
import sys

import pytest
from launching import ROOT
from plain import gradient_of, relative_error
from tiny import make_batch, make_model

from cocondenser.corpora.samplers import SAMPLERS
from cocondenser.trainers import GradientCache

SPEED = ROOT / "benchmarks/speed"


@pytest.mark.parametrize("objective", SAMPLERS)
def test_the_baseline_finds_our_gradient(tiny_backbone, objective, monkeypatch):
    monkeypatch.syspath_prepend(SPEED)
    from authors import Baseline

    model = make_model(objective, tiny_backbone, **{"skip_from": 1} if "condenser" in objective else {})
    batch = make_batch(objective, model, documents=6)
    baseline = Baseline(tiny_backbone, objective, 40, model.settings.temperature, chunk_rows=4).train()
    if len(baseline.head):
        baseline.head.load_state_dict(getattr(model, model.head_name).state_dict())
    baseline.backward(batch)
    GradientCache(model, 100, 0).backward(batch)
    assert relative_error(gradient_of(baseline.lm.bert), gradient_of(model.encoder)) < 1e-4


def test_a_row_gives_both_sides_time_and_memory(tiny_collection, tmp_path):
    only = ["--only", "^Encoding, small BERT, 20 queries", "--turns", "1", "--random-weights"]
    command = [sys.executable, SPEED, "--data", tiny_collection, *only, "--output", tmp_path / "results.json"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (result,) = json.loads((tmp_path / "results.json").read_text())
    assert len(result["turns"]) == len(result["peer"]["turns"])
    assert min(result["peak_bytes"], result["peer"]["peak_bytes"]) > 1e8
    assert f"**{result['peer']['seconds'] / result['seconds']:.2f}x**" in printed
    # 20 queries of 7 to 60 tokens, in two layers that have 12 x 128 x 128 weights each.
    assert 7 < result["products"] / (20 * 2 * 2 * 12 * 128**2) < 60
