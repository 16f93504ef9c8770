"""Files that earlier releases wrote must keep opening, with the results that they gave then."""

import json
import shutil

import pytest
from every_class import build, trainer_for
from launching import ROOT
from standalone import outputs_of
from write_formats import QUERY, RESUMED, TRAINING, AfterFirstStep

from cocondenser import modeling_cocondenser as modeling
from cocondenser.model_cards.lineage import Lineage
from cocondenser.modeling_cocondenser import InputError
from cocondenser.retrieval import Index, add_documents

FORMATS = ROOT / "tests/formats"


def versions_with(part):
    """A later version's folder holds only the parts whose format changed."""
    return sorted(path.parent.name for path in FORMATS.glob(f"*/{part}"))


@pytest.fixture(params=versions_with("models"))
def stored(request, tmp_path):
    return shutil.copytree(FORMATS / request.param, tmp_path / "stored")


def expected(stored, part):
    return json.loads((stored / "expected.json").read_text())[part]


def resume(stored, kind):
    watcher = AfterFirstStep()
    trainer = trainer_for(build(kind, stored / "models/dense"), stored / "later", [watcher], **TRAINING)
    trainer.train(resume_from_checkpoint=stored / "checkpoints" / kind / "checkpoint-1")
    return watcher.seen, trainer.state.global_step


def test_models_give_their_outputs(stored):
    for kind, then in expected(stored, "models").items():
        model_class = getattr(modeling, then["class"])
        for load in (model_class.from_pretrained, model_class.from_backbone):
            assert outputs_of(load(stored / "models" / kind)) == pytest.approx(then["outputs"], abs=1e-4), kind
    lineage = Lineage.read(stored / "models/dense")
    assert (lineage.license, lineage.stages[0].data_name, lineage.stages[0].steps) == ("apache-2.0", "Made up", 7)


@pytest.mark.parametrize("kind", RESUMED)
def test_a_checkpoint_resumes_where_its_run_stood(stored, kind):
    assert resume(stored, kind) == (pytest.approx(expected(stored, "resumed")[kind], rel=1e-3, abs=1e-5), 2)


@pytest.mark.parametrize("stored", versions_with("index"), indirect=True)
def test_an_index_gives_its_hits_and_takes_more_documents(stored):
    for index in (Index.open(stored / "index"), Index.open(stored / "index", FORMATS / "1/models/dense")):
        for name, then in expected(stored, "hits").items():
            hits = index.search(QUERY, 3, hybrid=name == "hybrid")
            assert [[hit.id, pytest.approx(hit.score, abs=1e-3), hit.text] for hit in hits] == then
    assert len(add_documents(stored / "index", [{"id": "new", "text": QUERY}])) == len(index) + 1


@pytest.mark.parametrize(
    ("file", "load"),
    [
        ("models/dense/config.json", lambda stored: modeling.DenseRetriever.from_pretrained(stored / "models/dense")),
        ("models/colbert/config.json", lambda stored: modeling.ColBertRanker.from_backbone(stored / "models/colbert")),
        ("models/dense/lineage.json", lambda stored: Lineage.read(stored / "models/dense")),
        ("checkpoints/dense/checkpoint-1/run_state.json", lambda stored: resume(stored, "dense")),
        ("checkpoints/towers/checkpoint-1/tuning/tuning.json", lambda stored: resume(stored, "towers")),
        ("index/index.json", lambda stored: Index.open(stored / "index")),
    ],
)
def test_a_newer_format_is_refused_by_name(stored, file, load):
    content = json.loads((stored / file).read_text())
    content.get("cocondenser", content).update(format_version=99, something_new=True)
    (stored / file).write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"(?is)version 99.*upgrade"):
        load(stored)
