"""The fields of dataclasses whose modules take seconds to import, read from their source.

A copied list would not do: the fields of `TrainingArguments` change with the installed transformers.
"""

import ast
import sys
from dataclasses import make_dataclass
from functools import cache, reduce
from importlib import import_module
from importlib.util import find_spec, resolve_name
from operator import or_
from pathlib import Path
from typing import Any

PLAIN_TYPES = {"bool": bool, "float": float, "int": int, "str": str, "None": type(None)}
BASES_ELSEWHERE = {"TrainingArguments": "transformers.training_args"}


def declared(module: str, name: str) -> Any:
    """The dataclass if its module is imported already, and otherwise a stand-in with its fields and no checks."""
    module = resolve_name(module, __package__)
    if module not in sys.modules:
        try:
            return make_dataclass(name, read_fields(module, name).items())
        except (OSError, KeyError):  # the source is missing, or is laid out in a way that only an import can follow
            pass
    return getattr(import_module(module), name)


def read_fields(module: str, name: str) -> dict[str, Any]:
    """Each field's type if that is plain, such as `int | None`, and otherwise `Any`."""
    node = _classes(module)[name]
    found: dict[str, Any] = {}
    for base in map(ast.unparse, node.bases):
        found |= read_fields(BASES_ELSEWHERE.get(base, module), base)
    for line in node.body:
        if isinstance(line, ast.AnnAssign) and not (hint := ast.unparse(line.annotation)).startswith("ClassVar"):
            kinds: list[Any] = [PLAIN_TYPES.get(kind) for kind in hint.split(" | ")]
            found[ast.unparse(line.target)] = reduce(or_, kinds) if all(kinds) else Any
    return found


@cache
def _classes(module: str) -> dict[str, ast.ClassDef]:
    # Asking for the module itself would import its package.
    top, *parts = module.split(".")
    root = Path(__file__).parent.parent if __name__.startswith(f"{top}.") else _folder_of(top)
    tree = ast.parse(root.joinpath(*parts).with_suffix(".py").read_bytes())
    return {node.name: node for node in tree.body if isinstance(node, ast.ClassDef)}


def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise KeyError(package)
    return Path(spec.origin).parent
