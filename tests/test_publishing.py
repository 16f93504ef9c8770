import json
import math
import shutil

import pytest
import torch
from every_class import build
from folders import contents
from hub_server import TOKEN
from huggingface_hub import HfApi, ModelCard
from tiny import make_texts
from transformers import AutoModel

from cocondenser.cli import main
from cocondenser.model_cards import UploadError, push
from cocondenser.modeling_cocondenser import DenseRetriever, InputError
from cocondenser.recipes import finetune, pretrain
from cocondenser.retrieval import build_index

REPOSITORY = "my-org/retriever"
COMMIT, TAG = "POST .*/commit/", "POST .*/tag/"


@pytest.fixture(scope="module")
def saved(tiny_backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    build("dense", tiny_backbone).save_pretrained(folder / "first")
    DenseRetriever.from_backbone(tiny_backbone, pooling="mean").save_pretrained(folder / "second")
    build("prefixes", tiny_backbone).save_pretrained(folder / "prefixes")
    return folder


def assert_published_whole(hub, folder, version):
    repository = hub.repositories[REPOSITORY]
    files = repository.files(version)
    assert files.keys() - contents(folder).keys() == {".gitattributes", "README.md", "lineage.json"}
    assert contents(folder).items() <= files.items()
    assert len(repository.commits) == 2  # the empty one, and this one


def test_a_version_is_one_commit_in_a_private_repository(hub, saved, capsys):
    before = contents(saved / "first")
    assert main(["push", str(saved / "first"), REPOSITORY, "--version", "v1.0.0", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    repository = hub.repositories[REPOSITORY]
    assert (printed["commit"], printed["private"], repository.private) == (repository.tags["v1.0.0"], True, True)
    assert_published_whole(hub, saved / "first", "v1.0.0")
    assert contents(saved / "first") == before
    card = ModelCard(repository.files()["README.md"].decode())
    assert card.data.license is None and f'"{REPOSITORY}", revision="v1.0.0"' in card.text


def test_only_the_user_makes_a_repository_public(hub, saved, capsys):
    assert main(["push", str(saved / "first"), "open", "--public", "--license", "MIT"]) == 0
    assert "is public" in capsys.readouterr().out
    assert not push(saved / "second", "me/open").private  # the Hub answers 409 to its second creation
    push(saved / "first", "me/closed")
    assert push(saved / "second", "me/closed", private=False).private
    first_commit = list(hub.repositories["me/open"].commits.values())[1]
    assert ModelCard(first_commit["README.md"].decode()).data.license == "mit"


def test_a_version_never_moves(hub, saved):
    first = push(saved / "first", REPOSITORY, "v1.0.0")
    with pytest.raises(InputError, match=r"already has v1\.0\.0"):
        push(saved / "second", REPOSITORY, "v1.0.0")
    assert_published_whole(hub, saved / "first", "v1.0.0")
    second = push(saved / "second", REPOSITORY, "v2.0.0")
    assert push(saved / "first", REPOSITORY, "v1.0.0").commit == first.commit
    repository = hub.repositories[REPOSITORY]
    assert (repository.tags, repository.branches["main"]) == (
        {"v1.0.0": first.commit, "v2.0.0": second.commit},
        second.commit,
    )
    poolings = [DenseRetriever.from_pretrained(REPOSITORY, revision=tag).settings.pooling for tag in repository.tags]
    assert poolings == ["cls", "mean"]


def test_a_version_taken_during_the_upload_stays_with_its_owner(hub, saved):
    theirs = push(saved / "first", REPOSITORY).commit
    tags = hub.repositories[REPOSITORY].tags
    hub.fail(TAG, lambda: tags.update({"v1.0.0": theirs}))  # so that the tag is answered with 409
    with pytest.raises(InputError, match="never moves"):
        push(saved / "second", REPOSITORY, "v1.0.0")
    assert tags == {"v1.0.0": theirs}


def test_a_commit_by_someone_else_is_not_mixed_into_a_version(hub, saved):
    push(saved / "first", REPOSITORY)
    repository = hub.repositories[REPOSITORY]

    def commit_other_weights():
        repository.commits["1" * 40] = repository.files() | {"model.safetensors": b"other"}
        repository.branches["main"] = "1" * 40

    hub.fail(COMMIT, commit_other_weights)  # after the client has found that its weights need no upload
    push(saved / "second", REPOSITORY, "v1.0.0")
    assert contents(saved / "second").items() <= repository.files("v1.0.0").items()


def test_an_earlier_models_files_go_and_the_users_stay(hub, saved):
    push(saved / "first", REPOSITORY, "v1.0.0")
    HfApi().upload_file(path_or_fileobj=b"mine", path_in_repo="notes.txt", repo_id=REPOSITORY)
    push(saved / "prefixes", REPOSITORY, "v2.0.0")
    extra = hub.repositories[REPOSITORY].files("v2.0.0").keys() - contents(saved / "prefixes").keys()
    assert extra == {".gitattributes", "README.md", "lineage.json", "notes.txt"}


@pytest.mark.parametrize(
    ("route", "action"),
    [
        ("repos/create", 429),
        ("preupload", 429),
        (COMMIT, 429),
        ("PUT", 503),
        (COMMIT, 500),
        (TAG, 502),
        ("PUT", "drop"),
        (COMMIT, "drop"),
        (COMMIT, "lose"),
        (TAG, "lose"),
    ],
)
def test_a_passing_failure_is_ridden_out(hub, saved, route, action):
    fault = hub.fail(route, action)
    push(saved / "first", REPOSITORY, "v1.0.0")
    assert fault.times == 0
    assert_published_whole(hub, saved / "first", "v1.0.0")


@pytest.mark.parametrize(("route", "action"), [(COMMIT, 429), (TAG, 503), ("PUT", "drop")])
def test_a_lasting_failure_leaves_no_version_and_can_be_rerun(hub, saved, route, action):
    fault = hub.fail(route, action, times=math.inf)
    with pytest.raises(UploadError, match="can be rerun"):
        push(saved / "first", REPOSITORY, "v1.0.0")
    assert not hub.repositories[REPOSITORY].tags
    fault.times = 0
    push(saved / "first", REPOSITORY, "v1.0.0")
    assert_published_whole(hub, saved / "first", "v1.0.0")


def test_a_wrong_token_is_a_mistake_with_a_remedy(hub, saved, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_Wrong")
    assert main(["push", str(saved / "first"), REPOSITORY]) == 2
    printed = capsys.readouterr().err
    assert "401" in printed and "hf auth login" in printed and "hf_Wrong" not in printed
    assert hub.requests.count("POST /api/repos/create") == 1 and not hub.repositories


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a/b/c"], "owner/name"),
        ([REPOSITORY, "--version", "main"], "v1.0.0"),
        ([REPOSITORY, "--branch", "v1.0.0"], "branch"),
        ([REPOSITORY, "--license", "apache2"], "apache-2.0"),
    ],
)
def test_a_bad_destination_is_refused_before_any_request(hub, saved, capsys, words, message):
    assert main(["push", str(saved / "first"), *words]) == 2
    assert message in capsys.readouterr().err and not hub.requests


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json", "runner.py", "config.json"])
def test_a_model_that_would_not_load_is_not_pushed(hub, saved, tmp_path, lost):
    shutil.copytree(saved / "first", tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(InputError, match="no model" if lost == "config.json" else lost):
        push(tmp_path / "model", REPOSITORY)
    assert not hub.requests


def test_a_plain_backbone_saved_again_without_its_code_is_not_pushed(hub, saved, tmp_path):
    AutoModel.from_pretrained(saved / "first", trust_remote_code=False).save_pretrained(tmp_path / "plain")
    with pytest.raises(InputError, match="lacks"):
        push(tmp_path / "plain", REPOSITORY)


def test_no_text_token_path_or_pickle_is_published(hub, tiny_backbone, tmp_path):
    marker, work = "zebrafinch", tmp_path / "privatefolder"
    shutil.copytree(tiny_backbone, work / "privatebase")
    texts = [f"{marker} {text}" for text in make_texts(24)]
    corpus, train, output = work / "privatecorpus.jsonl", work / "privaterows.jsonl", work / "privatemodel"
    corpus.write_text("".join(json.dumps({"id": f"{marker}{i}", "text": t}) + "\n" for i, t in enumerate(texts)))
    train.write_text("".join(json.dumps({"query": text[:30], "positive": text}) + "\n" for text in texts))
    options = {"max_steps": 2, "batch_size": 4, "push_to_hub": True, "hub_model_id": REPOSITORY, "hub_token": TOKEN}
    best = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    pretrain(work / "privatebase", corpus, work / "privatestage", run_name=str(work), **options, **best)
    finetune(work / "privatestage", train=train, corpus=corpus, output=output, tuning="ss-lora", **options)

    build_index(output, corpus, output / "index", progress=False)
    shutil.copy(corpus, output / "corpus.jsonl")
    shutil.copy(corpus, output / "query/queries.json")
    (output / "train.py").write_text(f"TOKEN = {TOKEN!r}")
    torch.save({"output_dir": str(output), "hub_token": TOKEN}, output / "training_args.bin")
    tokenizer_config = json.loads((output / "tokenizer_config.json").read_text())
    (output / "tokenizer_config.json").write_text(json.dumps(tokenizer_config | {"tokenizer_file": str(work)}))
    assert any(marker.encode() in content for content in contents(output / "index").values())
    push(output, REPOSITORY, "v1.0.0")

    repository = hub.repositories[REPOSITORY]
    published = {item for files in repository.commits.values() for item in files.items()}
    assert {"optimizer.safetensors", "trainer_state.json", "query/model.safetensors"} <= dict(published).keys()
    secrets = (marker, TOKEN, str(tmp_path), str(tiny_backbone), "privatefolder", "privatebase", "privatecorpus")
    for name, content in published:
        assert name.endswith((".json", ".safetensors", ".py", ".md", ".png", ".gitattributes")), name
        assert not content.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")), name
        for secret in (*secrets, "privaterows", "privatestage", "privatemodel"):
            assert secret.encode() not in content, (name, secret)
