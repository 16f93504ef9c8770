"""One flat set of options, from a preset, a YAML file and the caller, shared out among those who read them."""

import difflib
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args, get_origin

from ..modeling_cocondenser.errors import InputError

PRESETS = Path(__file__).parent / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def read_config(config: str | os.PathLike[str] | None) -> dict[str, Any]:
    if config is None:
        return {}
    import yaml

    path = PRESETS / f"{config}.yaml" if config in preset_names() else Path(config)
    if not path.is_file():
        raise InputError(f"--config {config}: no such file, and no such preset ({', '.join(preset_names())}).")
    try:
        options = yaml.safe_load(path.read_bytes()) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(options, dict):
        raise InputError(f"{path} must hold lines of the form `option: value`.")
    options = {str(name).replace("-", "_"): value for name, value in options.items()}
    if "extends" in options and options["extends"] not in preset_names():
        raise InputError(f"{path}: `extends` takes a preset's name ({', '.join(preset_names())}).")
    return merged(read_config(options.pop("extends", None)), options)


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. A limit on the run's length replaces the earlier layers' limits of every kind."""
    limits = {"max_steps", "max_minutes", "num_train_epochs"}
    options: dict[str, Any] = {}
    for layer in layers:
        given = {name: value for name, value in layer.items() if value is not None}
        replaced = limits if limits & given.keys() else {"batch_size"} if "per_device_train_batch_size" in given else ()
        options = {name: value for name, value in options.items() if name not in replaced} | given
    return options


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def refuse_unknown(options: Mapping[str, Any], owners: Collection[Any], others: Collection[str], job: str) -> None:
    known = {field.name for owner in owners for field in fields(owner) if field.init}.union(others)
    for name in sorted(options.keys() - known):
        hint = "".join(f" Did you mean {flag(guess)}?" for guess in difflib.get_close_matches(name, known, 1))
        raise InputError(f"{flag(name)} is not an option of {job}.{hint}")


def options_of(owner: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are fields of the dataclass `owner`, in the types it declares."""
    hints = {field.name: field.type for field in fields(owner) if field.init}
    return {name: typed(name, value, hints[name]) for name, value in options.items() if name in hints}


def options_of_all(owners: Iterable[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for owner in owners for name, value in options_of(owner, options).items()}


def typed(name: str, value: Any, hint: Any) -> Any:
    """Command lines give text, and so does YAML for a number such as 1e-4."""
    if hint is Any:
        return value
    kinds = (hint,) if get_origin(hint) is None else get_args(hint)
    kind = next((kind for kind in (float, int, bool) if kind in kinds), None)
    if kind is None and (value is True or (hint is str and not isinstance(value, str))):
        raise InputError(f"{flag(name)} takes text, not {value!r}.")
    if kind is None or (str in kinds and isinstance(value, str)):
        return value
    try:
        if kind is bool:
            return {"true": True, "false": False}[str(value).lower()]
        number = kind(str(value))
        return int(number) if name.endswith("_steps") and number >= 1 else number
    except (KeyError, ValueError, OverflowError):
        expected = {float: "a number", int: "a whole number", bool: "true or false"}[kind]
        raise InputError(f"{flag(name)} takes {expected}, not {value!r}.") from None
