import math
from functools import partial

import pytest
import torch
from plain import gradient_of, plain_step, relative_error
from plain_rankers import EXAMPLES, TEXTS, losses, make_ranker, score, training_batch
from test_gradient_cache import DEVICES, cached_step
from tiny import FAMILIES, make_tokenizer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from cocondenser.modeling_cocondenser import ColBertRanker, DenseRetriever, InputError, MonoBertRanker, ranking
from cocondenser.modeling_cocondenser import losses as loss_module
from cocondenser.modeling_cocondenser.losses import triplet_loss
from cocondenser.recipes.stages import RANKERS
from cocondenser.retrieval.reranking import load_ranker
from cocondenser.trainers.limits import TUNINGS
from cocondenser.trainers.tuning import TWO_SIDED

HYBRIDS = ("prefix,lora", "lora,prefix", "prefix,ss-lora", "ss-lora,prefix")
CASES = [
    (ranker, tuning)
    for ranker in RANKERS
    for tuning in TUNINGS + HYBRIDS
    if ranker != "monobert" or not any(name in tuning for name in TWO_SIDED)
]
QUERIES = [example.query for example in EXAMPLES]


def assert_exact(model, device="cpu", checkpointing=(False,)):
    expected_terms, expected = plain_step(losses, model, None)
    assert expected.norm() > 1e-4
    model.to(device)
    for recompute in checkpointing:
        if recompute:
            model.activation_checkpointing_enable()
        for chunk_tokens, memory in ((70, 0), (10**6, math.inf)):
            terms, gradient, _ = cached_step(model, training_batch(model), chunk_tokens, memory)
            assert terms == pytest.approx(expected_terms, rel=2e-5)
            assert relative_error(gradient, expected) < 1e-5


@pytest.mark.parametrize(("ranker", "tuning"), CASES)
def test_cached_gradients_equal_plain_ones_with_and_without_checkpointing(backbone_of, ranker, tuning):
    model = make_ranker(ranker, backbone_of(num_hidden_layers=2), tuning, pooling="mean")
    assert_exact(model, checkpointing=(False, True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", ["contrastive", "triplet", "distill"])
@pytest.mark.parametrize("ranker", RANKERS)
def test_every_loss_is_exact_in_many_blocks(tiny_backbone, ranker, loss, device, monkeypatch):
    monkeypatch.setattr(loss_module, "SCORES_PER_BLOCK", 1)
    monkeypatch.setattr("cocondenser.modeling_cocondenser.modeling_colbert.SIMILARITIES_AT_ONCE", 1500)
    model = make_ranker(ranker, tiny_backbone, loss=loss, temperature=0.5, contrastive_weight=0.3, pooling="mean")
    assert_exact(model, device)
    model.zero_grad()
    model(**training_batch(model)).loss.backward()
    assert relative_error(gradient_of(model), plain_step(losses, model, None)[1]) < 1e-5


@pytest.mark.parametrize(
    ("ranker", "tuning", "options", "settings"),
    [
        ("dense", "full", {"untied": True}, {}),
        ("dense", "prompt,prefix", {"direct_prompt": True}, {}),
        ("colbert", "ss-prefix", {"key_value_prefix": True}, {}),
        ("colbert", "prompt", {}, {"score_prompt": True}),
        ("twinbert", "ss-lora", {"lora_per_side": "query"}, {}),
    ],
)
def test_the_variants_are_exact(tiny_backbone, ranker, tuning, options, settings):
    assert_exact(make_ranker(ranker, tiny_backbone, tuning, options, **settings))


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"bert"}))
def test_prompts_and_lora_are_exact_on_other_backbones(backbone_of, family):
    assert_exact(make_ranker("colbert", backbone_of(family), "prompt,lora-dense"), checkpointing=(True,))
    assert_exact(
        make_ranker("monobert", backbone_of(family), "lora,prompt").double()
    )  # its groups nearly cancel in fp32


@pytest.mark.parametrize("ranker", RANKERS)
def test_dropout_replays_under_lora_and_a_prefix(backbone_of, ranker):
    model = make_ranker(ranker, backbone_of(dropout=0.3), "prefix,lora", {"lora_dropout": 0.3})
    kept, recomputed, other = (
        cached_step(model, training_batch(model), 70, memory, seed=(seed,))[1]
        for memory, seed in ((math.inf, 0), (0, 0), (0, 1))
    )
    assert relative_error(recomputed, kept) < 1e-6 < 0.05 < relative_error(other, kept)


@pytest.mark.parametrize("ranker", RANKERS)
def test_bf16_gradients_are_near_the_fp32_ones(tiny_backbone, ranker):
    model = make_ranker(ranker, tiny_backbone, "prompt,prefix", pooling="mean")
    autocasts = (None, partial(torch.autocast, "cpu", torch.bfloat16))
    exact, mixed = (cached_step(model, training_batch(model), autocast=autocast)[1] for autocast in autocasts)
    assert torch.cosine_similarity(mixed, exact, dim=0) > 0.9 and 0.8 < mixed.norm() / exact.norm() < 1.2


@pytest.mark.parametrize("tuning", ["full", "prompt,prefix"])
@pytest.mark.parametrize("ranker", RANKERS)
def test_a_score_is_the_same_alone_in_any_batch_and_after_saving(tiny_backbone, tmp_path, ranker, tuning, monkeypatch):
    model = make_ranker(ranker, tiny_backbone, tuning).eval()
    pairs = [(query, text) for query in QUERIES[:3] for text in TEXTS[:5]]
    with torch.no_grad():
        expected = torch.stack([score(model, *pair) for pair in pairs])
    together = model.score(*zip(*pairs, strict=True))
    torch.testing.assert_close(together, expected, atol=2e-5, rtol=1e-5)
    torch.testing.assert_close(torch.cat([model.score([q], [p]) for q, p in pairs]), expected, atol=2e-5, rtol=1e-5)
    assert model.score(["", "river"], ["river", ""]).isfinite().all() and model.score([], []).shape == (0,)

    model.save_pretrained(tmp_path)
    monkeypatch.setattr(ranking, "PASSAGES_AT_ONCE", 2)
    for loaded in (load_ranker(tmp_path), AutoModel.from_pretrained(tmp_path, trust_remote_code=True)):
        torch.testing.assert_close(loaded.score(*zip(*pairs, strict=True)), expected, atol=2e-5, rtol=1e-5)
    if ranker != "dense" or tuning != "full":
        assert not (tmp_path / "passage").exists()
        with pytest.raises(ValueError, match="trust_remote_code"):
            AutoModel.from_pretrained(tmp_path, trust_remote_code=False)


@pytest.mark.parametrize("family", ["bert", "roberta", "electra", "distilbert"])
def test_the_padded_forward_equals_the_fast_path_under_virtual_tokens(backbone_of, family):
    model = make_ranker("dense", backbone_of(family), "prompt,ss-prefix", pooling="mean").eval()
    inputs = model.tokenizer(TEXTS, padding=True, truncation=True, max_length=36, return_tensors="pt")
    torch.testing.assert_close(model(**inputs).embeddings, model.encode_passages(TEXTS), atol=1e-5, rtol=0)
    assert not torch.allclose(model(**inputs, side="query").embeddings, model.encode_passages(TEXTS), atol=1e-4)


def test_long_documents_are_cut_into_even_windows(tiny_backbone):
    model = make_ranker("twinbert", tiny_backbone, passage_max_length=51, document_max_length=80)
    lengths = [
        [len(w.ids) - 2 for w in own] for own in model.passage_windows(["river " * 500, "river " * 49], ["", ""])
    ]
    assert lengths == [[40, 40], [49]]


def test_colbert_marks_its_sides_and_drops_punctuation(tmp_path, tiny_backbone):
    tokenizer = type(make_tokenizer()).from_pretrained(tiny_backbone)
    tokenizer.add_tokens(["[unused0]", "[unused1]"])
    backbone = AutoModel.from_pretrained(tiny_backbone)
    backbone.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (tokenizer, backbone):
        part.save_pretrained(tmp_path)
    model = make_ranker("colbert", tmp_path).eval()
    ((query,),) = model.query_windows(["river"])
    assert tokenizer.convert_ids_to_tokens(query.ids) == ["[CLS]", "[unused0]", "river", "[SEP]", *["[MASK]"] * 8]
    (asked,), (found,) = model.encode_queries(["river"]), model.encode_passages(["stone, cloud."])
    assert asked.shape == (12, 128) and found.shape == (5, 128)
    assert model.score(["river"], ["stone, cloud."]).item() == pytest.approx(
        (asked @ found.T).max(1).values.sum().item()
    )
    assert_exact(model.train())


def test_the_triplet_loss_has_the_papers_values():
    assert triplet_loss(torch.tensor([[1.0, 1.0]])) == 0.5
    assert triplet_loss(torch.tensor([[math.log(3), 0, -math.inf]])) == pytest.approx(0.25)


@pytest.mark.parametrize(("family", "labels"), [*((family, 1) for family in FAMILIES), ("bert", 2), ("modernbert", 2)])
def test_a_stock_cross_encoder_keeps_its_scores(backbone_of, tmp_path, family, labels):
    tokenizer = type(make_tokenizer()).from_pretrained(backbone_of(family), model_max_length=60)
    template = {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] $B:1 [SEP]:1"}
    processor = type(tokenizer.backend_tokenizer.post_processor)(
        **template, special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    tokenizer.backend_tokenizer.post_processor = processor
    config = AutoConfig.from_pretrained(backbone_of(family), num_labels=labels)
    stock = AutoModelForSequenceClassification.from_config(config).eval()
    for part in (tokenizer, stock):
        part.save_pretrained(tmp_path)
    has_types = getattr(config, "type_vocab_size", 0) > 1
    queries = [QUERIES[i % 2] for i in range(len(TEXTS))]
    inputs = tokenizer(
        queries, TEXTS, padding=True, truncation=True, return_token_type_ids=has_types, return_tensors="pt"
    )
    logits = stock(**inputs).logits.detach()
    ranker = load_ranker(tmp_path)
    assert isinstance(ranker, MonoBertRanker) == (family != "modernbert")
    expected = logits[:, 0] if labels == 1 else logits[:, 1] - logits[:, 0]
    torch.testing.assert_close(ranker.score(queries, TEXTS), expected, atol=1e-5, rtol=1e-4)


def test_a_ranker_is_not_taken_for_another_kind(tiny_backbone, tmp_path):
    make_ranker("twinbert", tiny_backbone).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="use `rerank`"):
        DenseRetriever.from_backbone(tmp_path)
    with pytest.raises(InputError, match="is a TwinBertRanker"):
        ColBertRanker.from_backbone(tmp_path)
