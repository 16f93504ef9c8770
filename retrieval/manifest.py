"""`index.json`, which says what an index folder holds. Replacing it is what commits a change."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..modeling_cocondenser.errors import InputError
from .encoding import encoder_settings

if TYPE_CHECKING:
    from ..modeling_cocondenser import DenseRetriever

FORMAT = "cocondenser-index"
FORMAT_VERSION = 2
MANIFEST = "index.json"
ENCODER = "encoder"
PARTS = "parts"
UNFINISHED = ".unfinished"


@dataclass
class Part:
    """The documents of one `index` or `index --add` call. Counts are per shard."""

    digests: dict[str, str]
    documents: list[int]
    passages: list[int] = field(default_factory=list)
    total_tokens: int = 0
    cut_tokens: int = 0
    precision: str = "fp32"  # of the encoding; the vectors are stored in fp32. Version 1 lacks it

    @property
    def name(self) -> str:
        return hashlib.sha256(json.dumps([self.digests, self.documents]).encode()).hexdigest()[:16]

    def differences(self, other: Part) -> list[str]:
        if sum(self.documents) != sum(other.documents):
            return [f"the corpus (it had {sum(self.documents):,} documents and now has {sum(other.documents):,})"]
        return [f"the corpus's {name}s" for name, digest in self.digests.items() if other.digests[name] != digest]


@dataclass
class EncoderRecord:
    name: str
    passage_fingerprint: str
    dimension: int
    settings: dict[str, Any]

    @classmethod
    def of(cls, encoder: DenseRetriever) -> EncoderRecord:
        name = str(encoder.name_or_path)
        name = Path(name).resolve().name if os.path.isdir(name) else name  # saved settings hold no paths
        settings = encoder_settings(encoder)
        return cls(name or "an unnamed model", encoder.passage_fingerprint(), encoder.dimension, settings)

    def differences(self, other: EncoderRecord) -> list[str]:
        changed = [
            f"the model's {name} (was {value!r}, now {other.settings[name]!r})"
            for name, value in self.settings.items()
            if other.settings[name] != value and not name.startswith("query_")
        ]
        if not changed and other.passage_fingerprint != self.passage_fingerprint:
            return [f"the model's passage weights or tokenizer (was {self.name}, now {other.name})"]
        return changed


@dataclass
class Approximation:
    """A FAISS index over the stored vectors, and its recall@10 against exact search with these settings."""

    kind: str
    search_settings: dict[str, int]
    recall: float
    tuned: bool  # the settings were chosen by measurement, not by the user


@dataclass
class Manifest:
    encoder: EncoderRecord
    split_long: bool
    parts: list[Part]
    finished: bool = False
    approximation: Approximation | None = None
    hybrid: bool = False  # BM25's scores are stored too

    @classmethod
    def read(cls, folder: Path) -> Manifest:
        path = folder / MANIFEST
        if not path.is_file():
            raise InputError(f"{folder} holds no index. Build one with `cocondenser index --output {folder}`.")
        try:
            return cls.from_json(path.read_text(encoding="utf-8"), folder)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged or was written by another program. Use another folder.") from None

    @classmethod
    def from_json(cls, text: str | bytes, origin: Path) -> Manifest:
        stored = json.loads(text)
        if stored.pop("format") != FORMAT:
            raise ValueError("another format")
        if (version := stored.pop("format_version")) > FORMAT_VERSION:
            raise InputError(
                f"{origin} has index format version {version}, and this cocondenser reads up to version "
                f"{FORMAT_VERSION}. Upgrade cocondenser."
            )
        stored["encoder"] = EncoderRecord(**stored["encoder"])
        stored["parts"] = [Part(**part) for part in stored["parts"]]
        stored["approximation"] = stored["approximation"] and Approximation(**stored["approximation"])
        return cls(**stored)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION} | asdict(self), indent=1)

    def write(self, folder: Path) -> None:
        with replacing(folder / MANIFEST) as path:
            path.write_text(self.to_json(), encoding="utf-8")

    def refuse_changes(
        self, output: Path, encoder: EncoderRecord, split_long: bool, precision: str | None, corpus: Part | None
    ) -> None:
        """Refuse a rerun into `output` that would give other vectors than the ones there."""
        changed = self.encoder.differences(encoder)
        if split_long != self.split_long:
            changed.append(f"--split-long (was {'on' if self.split_long else 'off'})")
        if precision and self.parts[0].precision not in (precision, "fp32"):
            changed.append(f"--precision (was {self.parts[0].precision})")
        if corpus:
            changed += self.parts[0].differences(corpus)
        if changed:
            raise InputError(
                f"{output} was made from other input. Changed: {'; '.join(changed)}.\n"
                "Choose another --output, or delete this one. `index --add` extends an index with new documents."
            )

    @property
    def kind(self) -> str:
        return self.approximation.kind if self.approximation else "exact"

    def faiss_file(self, kind: str) -> str:
        return f"{kind}-{len(self.parts)}.faiss"

    @property
    def bm25_folder(self) -> str:
        return f"bm25-{len(self.parts)}"

    @property
    def truncated_share(self) -> float:
        return sum(part.cut_tokens for part in self.parts) / max(sum(part.total_tokens for part in self.parts), 1)

    def summary(self) -> dict[str, Any]:
        return {
            "documents": sum(sum(part.documents) for part in self.parts),
            "passages": sum(sum(part.passages) for part in self.parts),
            "truncated_share": self.truncated_share,
            "model": self.encoder.name,
            "dimension": self.encoder.dimension,
            **self.encoder.settings,
            "split_long": self.split_long,
            "precision": ", ".join(dict.fromkeys(part.precision for part in self.parts)),
        }


@contextmanager
def replacing(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a path to write to, in `scratch` or beside `path`. `path` then appears whole or not at all."""
    unfinished = (scratch or path.parent) / f"{path.name}.{os.getpid()}{UNFINISHED}"
    try:
        yield unfinished
        with unfinished.open("r+b") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
