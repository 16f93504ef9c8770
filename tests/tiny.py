"""Tiny random backbones, their tokenizers and a made-up corpus, all built in code."""

import functools
import random
import string

import numpy as np
import torch
from folders import write_beir
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedTokenizerFast

import cocondenser.modeling_cocondenser as modeling
from cocondenser.corpora import PretrainingText
from cocondenser.corpora.samplers import SAMPLERS
from cocondenser.corpora.tokenised import tokenise

WORDS = (
    "river stone cloud apple engine garden silver window forest candle bridge winter copper meadow rocket "
    "violin harbor pepper desert island marble tunnel lantern orchard glacier compass thunder velvet "
    "the a of and in is to with"
).split()
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
FAMILIES = {
    "bert": ("wordpiece", {}),
    "roberta": ("bpe", {}),
    "xlm-roberta": ("sentencepiece", {}),
    "electra": ("wordpiece", {"embedding_size": 16}),
    "distilbert": ("wordpiece", {"hidden_dim": 48}),
    "mpnet": ("wordpiece", {}),
    "deberta-v2": ("sentencepiece", {"relative_attention": True, "position_biased_input": False}),
    "modernbert": ("bpe", {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2}),
}
DROPOUTS = (
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "dropout",
    "attention_dropout",
    "mlp_dropout",
    "embedding_dropout",
)


def make_texts(count, seed=0, sentences=(2, 6)):
    """Documents that each favour a few words of their own, so that their spans can be matched."""
    rng = random.Random(seed)
    texts = []
    for _ in range(count):
        own = [*rng.sample(WORDS[:28], 3), "".join(rng.choices(string.ascii_lowercase, k=3))]
        parts = [rng.choices(own * 3 + WORDS[28:], k=rng.randint(3, 9)) for _ in range(rng.randint(*sentences))]
        texts.append(" ".join(" ".join(words).capitalize() + "." for words in parts))
    return texts


@functools.cache
def make_tokenizer(kind="wordpiece"):
    characters = string.ascii_lowercase + string.digits + string.punctuation + "山水火木金土日月。"
    if kind == "wordpiece":
        pieces = dict.fromkeys([*SPECIAL, *WORDS, *characters, *(f"##{c}" for c in characters[:36])])
        backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    elif kind == "bpe":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=SPECIAL, initial_alphabet=alphabet)
        backend.train_from_iterator(make_texts(50), trainer)
    else:
        pieces = dict.fromkeys([*SPECIAL, "▁", *(f"▁{word[:4]}" for word in WORDS), *characters])
        backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3))
        backend.normalizer = normalizers.Lowercase()
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 0), ("[SEP]", 2)]
    )
    roles = ("cls_token", "pad_token", "sep_token", "unk_token", "mask_token")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **dict(zip(roles, SPECIAL, strict=True)))


def make_backbone(folder, family="bert", dropout=0.0, seed=0, **overrides):
    kind, extra = FAMILIES.get(family, ("wordpiece", {}))
    tokenizer = make_tokenizer(kind)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    ids = {"vocab_size": len(tokenizer), "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = AutoConfig.for_model(
        family, **sizes | ids | {"max_position_embeddings": 130, "initializer_range": 0.1} | extra | overrides
    )
    for name in DROPOUTS:
        if hasattr(config, name):
            setattr(config, name, dropout)
    torch.manual_seed(seed)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def make_model(objective, backbone, **settings):
    return getattr(modeling, SAMPLERS[objective].model_class).from_backbone(backbone, **settings).train()


def make_batch(objective, model, documents=7, max_length=40, **options):
    sampler = SAMPLERS[objective](max_length=max_length, **options).bind(model)
    texts = [PretrainingText("", text) for text in make_texts(documents, sentences=(1, 7))]
    return sampler.collate(tokenise(texts, model.text), np.arange(documents, dtype=np.uint64))


def write_collection(folder, documents=60):
    """A BEIR folder whose queries are the documents' first words; every third query is for testing."""
    texts = make_texts(documents)
    corpus = [(f"d{i}", "", text) for i, text in enumerate(texts)]
    queries = {f"q{i}": " ".join(text.split()[:5]) for i, text in enumerate(texts)}
    for split in ("train", "test"):
        qrels = {f"q{i}": [f"d{i}"] for i in range(documents) if (i % 3 == 0) == (split == "test")}
        write_beir(folder, corpus, queries, qrels, split)
    return folder


def stored_weights(folder):
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])
