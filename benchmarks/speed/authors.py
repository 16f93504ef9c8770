"""The authors' algorithms on stock modules: the peer of a pre-training update.

Spans are padded to the maximum length and taken a chunk at a time. Masked-LM terms have logits at every
position, and coCondenser's first pass runs the whole masked-LM model.
"""

import torch
from job import Job, Turns
from ours import pretraining_data
from torch import nn
from torch.nn import functional
from transformers import BertForMaskedLM
from transformers.models.bert.modeling_bert import BertLayer

from cocondenser.corpora.sampling import BatchPlan

IGNORED = -100
HEAD_LAYERS = {"condenser": 2, "cocondenser": 2, "cotmae": 2, "retromae": 1, "ict": 0, "crop": 0}

Batch = dict[str, torch.Tensor]


class Baseline(nn.Module):
    def __init__(self, name: str, objective: str, max_length: int, temperature: float, chunk_rows: int) -> None:
        super().__init__()
        self.lm = BertForMaskedLM.from_pretrained(name)
        self.head = nn.ModuleList(BertLayer(self.lm.config) for _ in range(HEAD_LAYERS[objective]))
        self.objective, self.max_length = objective, max_length
        self.temperature, self.chunk_rows = temperature, chunk_rows

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.lm.device.type, torch.bfloat16, enabled=self.lm.device.type == "cuda")

    def encode(self, chunk: Batch):
        return self.lm(chunk["input_ids"], chunk["attention_mask"], labels=chunk["labels"], output_hidden_states=True)

    def decode(self, chunk: Batch, states: tuple[torch.Tensor, ...]) -> torch.Tensor:
        cls = states[-1][:, :1]
        if self.objective in ("condenser", "cocondenser"):
            tokens = states[self.lm.config.num_hidden_layers // 2]
        else:
            tokens = self.lm.bert.embeddings(chunk["decoder_input_ids"])
        context = cls.unflatten(0, (-1, 2)).flip(1).flatten(0, 1) if self.objective == "cotmae" else cls
        hidden = torch.cat([context, tokens[:, 1:]], dim=1)
        if self.objective == "retromae":
            return self.decode_in_two_streams(cls, hidden, chunk["decoder_visible"])
        for layer in self.head:
            hidden = layer(hidden, chunk["attention_mask"][:, None, None])
        return hidden

    def decode_in_two_streams(self, cls: torch.Tensor, content: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        layer, own = self.head[0], self.head[0].attention.self
        asking = cls + self.lm.bert.embeddings.position_embeddings.weight[: content.shape[1]]
        streams = (own.query(asking), own.key(content), own.value(content))
        heads = [stream.unflatten(2, (own.num_attention_heads, -1)).transpose(1, 2) for stream in streams]
        mixed = functional.scaled_dot_product_attention(*heads, visible[:, None], own.dropout.p * self.training)
        attended = layer.attention.output(mixed.transpose(1, 2).flatten(2), asking)
        return layer.output(layer.intermediate(attended), attended)

    def mlm_losses(self, chunk: Batch, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        labels = "decoder_labels" if "decoder_labels" in chunk else "labels"
        with self.autocast():
            output = self.encode(chunk)
            logits = self.lm.cls(self.decode(chunk, output.hidden_states))
            head_loss = functional.cross_entropy(logits.flatten(0, 1), chunk[labels].flatten())

        def share(name: str) -> torch.Tensor:
            return (chunk[name] != IGNORED).sum() / (batch[name] != IGNORED).sum()

        vectors = functional.normalize(output.hidden_states[-1][:, 0].float())
        return output.loss * share("labels") + head_loss * share(labels), vectors

    def padded(self, batch: Batch) -> Batch:
        lack = self.max_length - batch["input_ids"].shape[1]
        padded = {
            name: functional.pad(rows, (0, lack) * (rows.dim() - 1), value=IGNORED if "labels" in name else 0)
            for name, rows in batch.items()
            if rows.dim() > 1 and name != "relevant_keys"
        }
        if "decoder_visible" in padded:
            padded["decoder_visible"][:, :, 0] = True
        return {name: rows.to(self.lm.device) for name, rows in padded.items()}

    def backward_pairs(self, batch: Batch) -> None:
        """ICT and crops: each side is padded only to its longest row, and encoded once."""
        sides = []
        for first in (0, 1):
            ids, mask = batch["input_ids"][first::2], batch["attention_mask"][first::2]
            width = int(mask.sum(dim=1).max())
            with self.autocast():
                states = self.lm.bert(ids[:, :width], mask[:, :width]).last_hidden_state
            sides.append(functional.normalize(states[:, 0].float()))
        scores = sides[0] @ sides[1].T / self.temperature
        functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device)).backward()

    def backward_cached(self, chunks: list[Batch], batch: Batch) -> None:
        generator = torch.cuda if self.lm.device.type == "cuda" else torch
        states, parts = [], []
        for chunk in chunks:
            states.append(generator.get_rng_state())
            with torch.no_grad(), self.autocast():
                parts.append(functional.normalize(self.encode(chunk).hidden_states[-1][:, 0].float()))
        vectors = torch.cat(parts).requires_grad_()
        scores = (vectors @ vectors.T / self.temperature).fill_diagonal_(-torch.inf)
        functional.cross_entropy(scores, torch.arange(len(vectors), device=scores.device) ^ 1).backward()
        for chunk, state, gradient in zip(chunks, states, vectors.grad.split(self.chunk_rows), strict=True):
            generator.set_rng_state(state)
            loss, again = self.mlm_losses(chunk, batch)
            (loss + (again * gradient).sum()).backward()

    def backward(self, batch: Batch) -> None:
        batch = self.padded(batch)
        starts = range(0, len(batch["input_ids"]), self.chunk_rows)
        chunks = [{name: rows[start : start + self.chunk_rows] for name, rows in batch.items()} for start in starts]
        if not self.head:
            self.backward_pairs(batch)
        elif self.objective == "cocondenser":
            self.backward_cached(chunks, batch)
        else:
            for chunk in chunks:
                self.mlm_losses(chunk, batch)[0].backward()


def pretrain(job: Job, turns: Turns, chunk_rows: int) -> None:
    """On the batch that ours gets, which is made beforehand."""
    model, data = pretraining_data(job)
    batch = next(data.batches(BatchPlan(job.options["batch_size"]), [0]))
    shape = (job.options["objective"], data.sampler.max_length, model.settings.temperature, chunk_rows)
    del model
    baseline = Baseline(job.model, *shape).to(job.device).train()
    optimizer = torch.optim.AdamW(baseline.parameters(), lr=2e-5, fused=True)
    for warms_up in turns:
        rows = (2 if job.device == "cpu" else chunk_rows) if warms_up else None
        baseline.backward({name: tensor[:rows] for name, tensor in batch.items()})
        nn.utils.clip_grad_norm_(baseline.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
