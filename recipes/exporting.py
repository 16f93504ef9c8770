"""A dense retriever's towers as ONNX graphs, for serving without torch."""

import json
import logging
import os
import shutil
import warnings
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from ..modeling_cocondenser import DenseRetriever, InputError
from ..modeling_cocondenser.text import Side, plain_backend
from .output import open_run_folder
from .training import connect_processes, weights_digest

SIDES: tuple[Side, ...] = ("passage", "query")
INPUTS = ("input_ids", "attention_mask")
TOLERANCE = 1e-3  # relative to a vector's length


@dataclass
class Exported:
    output: str
    dimension: int
    largest_error: float  # of ONNX Runtime's vectors against `encode_*`, relative to their length


class _Tower(torch.nn.Module):
    def __init__(self, retriever: Any, side: Side) -> None:
        super().__init__()
        self.retriever, self.side = retriever, side

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.retriever(input_ids, attention_mask, side=self.side).embeddings


def export_onnx(model: str | os.PathLike[str], output: str | os.PathLike[str], revision: str | None = None) -> Exported:
    """Write `query/` and `passage/`, each with `model.onnx` and `tokenizer.json`, and check them in ONNX Runtime.

    The graphs take any batch size and length, and return vectors that are ready for inner products.
    """
    if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        raise InputError("Exporting needs the ONNX packages; run `pip install '.[onnx]'` in cocondenser's folder.")
    with open_run_folder(output, connect_processes({})) as folder:
        retriever = DenseRetriever.from_backbone(model, revision=revision)
        retriever.configure(normalize=retriever.settings.unit_scores)
        result = folder.claim({"job": "export", "model": weights_digest(retriever), **asdict(retriever.settings)})
        if not result:
            result = {"dimension": retriever.dimension}
            folder.finish(result, lambda staging: result.update(largest_error=_write_towers(retriever, staging)))
    return Exported(str(Path(output)), **result)


def _write_towers(retriever: Any, folder: Path) -> float:
    """Returns the largest error that the check found."""
    for side in SIDES:
        if side == "query" and type(retriever) is DenseRetriever:  # its one encoder serves both sides
            shutil.copytree(folder / "passage", folder / side)
        else:
            (folder / side).mkdir()
            _write_graph(retriever, side, folder / side / "model.onnx")
        tokenizer = plain_backend(retriever.tokenizer)
        tokenizer.enable_truncation(getattr(retriever.settings, f"{side}_max_length"))
        tokenizer.enable_padding(pad_id=retriever.text.pad_id, pad_token=tokenizer.id_to_token(retriever.text.pad_id))
        tokenizer.save(str(folder / side / "tokenizer.json"))
    formats = {
        "query": retriever.settings.query_prompt + "{text}",
        "passage": retriever.text.passage_text("{text}"),
        "passage_with_title": retriever.text.passage_text("{text}", "{title}"),
    }
    (folder / "formats.json").write_text(json.dumps(formats, indent=2))
    error = max(_error(retriever, side, folder / side, formats[side]) for side in SIDES)
    if not error <= TOLERANCE:
        raise InputError(f"The exported vectors differ from the model's by {error:.1e}, so nothing is kept.")
    return error


def _write_graph(retriever: Any, side: Side, path: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    ids = torch.full((2, 4), retriever.text.pad_id)
    axes = {0: "batch", 1: "length"}
    exporter_log = logging.getLogger("torch.onnx")
    level = exporter_log.level
    exporter_log.setLevel(logging.ERROR)  # it reports on torchvision and on its own internals
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Tower(retriever, side).eval(),
                (ids, torch.ones_like(ids)),
                input_names=INPUTS,
                output_names=["embeddings"],
                dynamic_shapes=(axes, axes),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f"torch cannot export this {retriever.encoder.config.model_type} model: {cause}") from error
    finally:
        exporter_log.setLevel(level)
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # each node has a stack trace, with local paths
    program.save(path)


def _error(retriever: Any, side: Side, folder: Path, text_format: str) -> float:
    """On shapes that the exporter never saw: a padded batch with a text that is cut, and one short text."""
    import onnxruntime

    session = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    encode = retriever.encode_queries if side == "query" else retriever.encode_passages
    errors = []
    for texts in (["the river", "a stone in a garden " * 200, "winter is in the forest"], ["a"]):
        rows = tokenizer.encode_batch([text_format.replace("{text}", text).strip() for text in texts])
        feed = dict(zip(INPUTS, ([row.ids for row in rows], [row.attention_mask for row in rows]), strict=True))
        found, expected = torch.from_numpy(session.run(None, feed)[0]), encode(texts)
        errors.append((found - expected).norm(dim=1) / expected.norm(dim=1))
    return float(torch.cat(errors).nan_to_num(torch.inf).max())
