import copy
import math
from functools import partial

import pytest
import torch
from devices import DEVICES
from plain import LOSSES, gradient_of, plain_step, relative_error
from tiny import FAMILIES, make_batch, make_model

from cocondenser.modeling_cocondenser import kernels, losses, products
from cocondenser.modeling_cocondenser.losses import IGNORED
from cocondenser.trainers import GradientCache


def cached_step(model, batch, chunk_tokens=64, memory_bytes=0, autocast=None, **options):
    model.zero_grad()
    cache = GradientCache(model, chunk_tokens, memory_bytes, *[autocast] * bool(autocast))
    terms = cache.backward(batch, **options)
    return {name: term.item() for name, term in terms.items()}, gradient_of(model), cache


def assert_exact(objective, model, batch, **options):
    expected_terms, expected = plain_step(LOSSES[objective], model, batch)
    terms, gradient, cache = cached_step(model, batch, **options)
    assert terms == pytest.approx(expected_terms, rel=1e-5)
    assert relative_error(gradient, expected) < 1e-5
    return cache


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("objective", LOSSES)
def test_every_objective_equals_plain_autograd_on_every_backbone(backbone_of, objective, family):
    model = make_model(objective, backbone_of(family), **{"pooling": "mean"} if objective == "crop" else {})
    assert_exact(objective, model, make_batch(objective, model), chunk_tokens=150)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("chunk_tokens", [1, 50, 130, 10**6])
@pytest.mark.parametrize("kept", [0, 0.5, 1.01])
def test_any_chunk_budget_and_share_of_kept_graphs_is_exact(tiny_backbone, chunk_tokens, kept, device):
    model = make_model("cocondenser", tiny_backbone).to(device)
    batch = make_batch("cocondenser", model)
    layouts = model.plan_chunks(batch, chunk_tokens)
    everything = sum(layout.size * model.graph_bytes_per_token(layout.widths[0]) for layout in layouts)
    cache = assert_exact("cocondenser", model, batch, chunk_tokens=chunk_tokens, memory_bytes=kept * everything)
    if len(layouts) > 1:
        assert cache.kept_share == pytest.approx(kept, abs=0.35 if kept == 0.5 else 0.02)


@pytest.mark.parametrize("objective", ["cocondenser", "ict"])
@pytest.mark.parametrize(
    "settings", [{"temperature": 0.02}, {"similarity": "dot", "temperature": 1.0, "mlm_weight": 0.3}]
)
def test_loss_options_reach_the_cache(tiny_backbone, objective, settings):
    model = make_model(objective, tiny_backbone, **settings)
    assert_exact(objective, model, make_batch(objective, model))


@pytest.mark.parametrize("objective", LOSSES)
def test_many_blocks_of_rows_scores_and_logits_are_exact(tiny_backbone, objective, monkeypatch):
    monkeypatch.setattr(losses, "SCORES_PER_BLOCK", 500)
    model = make_model(objective, tiny_backbone)
    model._block_padding = lambda: 10
    batch = make_batch(objective, model, documents=70)
    assert len(model.plan_chunks(batch, 10**6)[0].blocks) > 3
    assert_exact(objective, model, batch, chunk_tokens=10**6)


@pytest.mark.parametrize("onednn", [False, True])
def test_both_matrix_libraries_are_exact(tiny_backbone, onednn, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(products, "prefers_onednn", lambda: onednn)
    model = make_model("cocondenser", tiny_backbone)
    assert_exact("cocondenser", model, make_batch("cocondenser", model, documents=30), chunk_tokens=10**6)


@pytest.mark.parametrize("objective", ["condenser", "cocondenser", "cotmae", "retromae", "ict"])
def test_forward_gives_the_same_named_losses(tiny_backbone, objective):
    model = make_model(objective, tiny_backbone)
    batch = make_batch(objective, model)
    expected_terms, expected = plain_step(LOSSES[objective], model, batch)
    output = model(**{name: value for name, value in batch.items() if name != "keys" or model.batch_label_names})
    output.loss.backward()
    assert output.loss.item() == pytest.approx(sum(expected_terms.values()), rel=1e-5)
    assert relative_error(gradient_of(model), expected) < 1e-5


def test_a_retained_graph_can_be_differentiated_twice(tiny_backbone):
    model = make_model("condenser", tiny_backbone)
    batch = make_batch("condenser", model)
    _, expected = plain_step(LOSSES["condenser"], model, batch)
    loss = model(batch["input_ids"], batch["attention_mask"], batch["labels"]).loss
    loss.backward(retain_graph=True)
    loss.backward()
    assert relative_error(gradient_of(model), 2 * expected) < 1e-5


def test_chunks_with_few_and_many_labels_share_one_mean(tiny_backbone):
    model = make_model("cocondenser", tiny_backbone)
    batch = make_batch("cocondenser", model, documents=4)
    longest = batch["attention_mask"].sum(1).argmax()
    batch["labels"][:] = IGNORED
    batch["labels"][longest, 1:21], batch["labels"][longest - 1, 1] = 9, 10
    assert_exact("cocondenser", model, batch, chunk_tokens=1)


def test_a_batch_without_labels_has_zero_mlm_loss(tiny_backbone):
    model = make_model("cocondenser", tiny_backbone)
    terms, gradient, _ = cached_step(model, make_batch("cocondenser", model, mask_rate=0.0))
    assert terms["head_mlm_loss"] == terms["encoder_mlm_loss"] == 0
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet"])
def test_both_passes_draw_the_same_dropout(backbone_of, family, device):
    model = make_model("cocondenser", backbone_of(family, dropout=0.3)).to(device)
    batch = make_batch("cocondenser", model)
    untouched, outer_state, seen, encode = copy.deepcopy(batch), torch.get_rng_state(), {}, model.encode_chunk

    def record(batch, layout):
        encoded = encode(batch, layout)
        seen.setdefault(tuple(layout.rows), []).append(encoded.vectors.detach())
        return encoded

    model.encode_chunk = record
    _, recomputed, _ = cached_step(model, batch, chunk_tokens=90)
    assert len(seen) > 2
    for first, second in seen.values():
        torch.testing.assert_close(first, second, rtol=0, atol=1e-6)
    assert all(torch.equal(batch[name], untouched[name]) for name in batch)
    assert torch.equal(torch.get_rng_state(), outer_state)
    assert relative_error(cached_step(model, batch, 90, math.inf)[1], recomputed) < 1e-6
    assert relative_error(cached_step(model, batch, 90, seed=(1,))[1], recomputed) > 0.1


def test_with_dropout_the_gradient_is_that_of_the_reported_loss(backbone_of):
    model = make_model("cocondenser", backbone_of(dropout=0.3)).double()
    batch = make_batch("cocondenser", model)
    _, gradient, _ = cached_step(model, batch)
    weights, direction = torch.nn.utils.parameters_to_vector(model.parameters()).detach(), gradient / gradient.norm()

    def loss_at(step):
        torch.nn.utils.vector_to_parameters(weights + step * direction, model.parameters())
        return sum(cached_step(model, batch)[0].values())

    assert (loss_at(1e-5) - loss_at(-1e-5)) / 2e-5 == pytest.approx(gradient.norm().item(), rel=1e-5)


def test_dropout_drops_at_its_rate_and_keeps_the_mean():
    torch.manual_seed(0)
    dropped = kernels.dropout(torch.ones(999, 1001), 0.1)
    assert (dropped == 0).float().mean().item() == pytest.approx(0.1, abs=0.002)
    assert dropped.mean().item() == pytest.approx(1, abs=0.002)


def test_attention_with_dropout_averages_to_attention_without():
    torch.manual_seed(0)
    queries, keys, values = torch.randn(3, 1, 2, 5, 8).expand(3, 20000, 2, 5, 8)
    visible = torch.tensor([True, True, True, False, False])[None, None, None]
    expected = torch.nn.functional.scaled_dot_product_attention(queries[:1], keys[:1], values[:1], visible)
    torch.testing.assert_close(
        kernels.attention(queries, keys, values, visible, 0.2).mean(0), expected[0], atol=0.03, rtol=0
    )


@pytest.mark.parametrize("family", ["bert", "modernbert", "mpnet"])
@pytest.mark.parametrize("objective", ["cocondenser", "cotmae", "crop"])
def test_activation_checkpointing_changes_nothing(backbone_of, objective, family):
    model = make_model(objective, backbone_of(family, dropout=0.2))
    batch = make_batch(objective, model)
    _, expected, _ = cached_step(model, batch)
    model.activation_checkpointing_enable()
    assert model.recompute_layers == (family != "mpnet")
    for memory_bytes in (0, math.inf):
        assert relative_error(cached_step(model, batch, memory_bytes=memory_bytes)[1], expected) < 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("objective", ["cocondenser", "cotmae", "retromae", "crop"])
@pytest.mark.parametrize(("dtype", "scale", "tolerance"), [(torch.bfloat16, 1, 0.1), (torch.float16, 128, 0.02)])
def test_half_precision_is_near_fp32_and_scaled_once(tiny_backbone, objective, dtype, scale, tolerance, device):
    model = make_model(objective, tiny_backbone)
    batch = make_batch(objective, model)
    expected_terms, expected = plain_step(LOSSES[objective], model, batch)
    terms, gradient, _ = cached_step(
        model.to(device), batch, autocast=partial(torch.autocast, device, dtype), scale=scale
    )
    assert terms == pytest.approx(expected_terms, rel=0.02)
    assert 0 < relative_error(gradient / scale, expected) < tolerance
