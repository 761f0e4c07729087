"""Settings: nested dictionaries that hold only what somebody said, layered and then checked against a dataclass."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, cast, get_args

from docstring_parser import parse
from jsonargparse import ArgumentError, ArgumentParser

from vitpe.errors import UserError, did_you_mean, first_line

Settings = dict[str, Any]
Config = TypeVar("Config")


def deep_merge(*layers: Settings) -> Settings:
    """Later layers win, key by key."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            below = merged.get(key)
            merged[key] = (
                deep_merge(below if isinstance(below, dict) else {}, value) if isinstance(value, dict) else value
            )
    return merged


def flatten(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def unflatten(settings: Mapping[Any, Any]) -> Settings:
    """Spread dotted keys, as in `optim.lr: 1e-3`, into sections."""
    layers = []
    for key, value in settings.items():
        value = unflatten(value) if isinstance(value, Mapping) else value
        for name in reversed(str(key).split(".")):
            value = {name: value}
        layers.append(value)
    return deep_merge(*layers)


def to_jsonable(settings: Settings) -> Settings:
    """As YAML and JSON would give them back: lists for tuples, text for paths, and Python's numbers for NumPy's."""

    def simplify(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise UserError(f"A setting cannot be {value!r}, which no file could store. Give a number, text or a list.")

    return json.loads(json.dumps(settings, default=simplify))


def build_config(kind: type[Config], settings: Settings) -> Config:
    """Check the keys and types of `settings`, and fill in the defaults."""
    settings = to_jsonable(settings)
    _check_keys(kind, settings)
    try:
        return _construct(kind, _parser_for(cast(type, kind)).parse_object(settings).as_dict())
    except ArgumentError as error:
        raise UserError(explain(error, kind)) from error


@cache
def _parser_for(kind: Any) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, sub_configs=False)
    return parser


def explain(error: ArgumentError, kind: Any, prefix: str = "") -> str:
    """jsonargparse's account of a wrong value, which can run to a page, as one line."""
    key, value = (re.search(pattern, str(error)) for pattern in (r'Parser key "([\w.]+)"', r"Got value: (.*)"))
    if key is None or not key[1].startswith(prefix):
        return first_line(error)
    for name in key[1].removeprefix(prefix).split("."):
        kind = next((field.type for field in fields(kind) if field.name == name), None) if is_dataclass(kind) else kind
    if kind is None:
        return " ".join(str(error).split())
    wanted = kind.__name__ if isinstance(kind, type) else str(kind)
    wanted = re.sub(r"typing\.(Union|Literal)\[([^]]*)]", r"one of \2", wanted).replace("typing.", "")
    return f"{key[1]} cannot be {value[1] if value else 'that'}. It takes {wanted.replace('None', 'null')}."


def known_keys(kind: Any, prefix: str = "") -> list[str]:
    keys = []
    for field in fields(kind):
        keys += known_keys(field.type, f"{prefix}{field.name}.") if is_dataclass(field.type) else [prefix + field.name]
    return keys


def field_docs(kind: Any) -> dict[str, str]:
    """What the docstrings of a section and of its bases say of each key."""
    return {
        parameter.arg_name: " ".join((parameter.description or "").split())
        for owner in kind.__mro__[:-1]
        for parameter in parse(owner.__doc__ or "").params
    }


def unknown_key(key: str, known: list[str]) -> UserError:
    elsewhere = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = did_you_mean(elsewhere[0], elsewhere) if elsewhere else did_you_mean(key, known)
    return UserError(f"Unknown key {key}.{hint} --help lists the keys.")


def _check_keys(root: Any, settings: Settings, kind: Any = None, prefix: str = "") -> None:
    types = {field.name: field.type for field in fields(kind or root)}
    for key, value in list(settings.items()):
        if key not in types:
            raise unknown_key(prefix + key, known_keys(root))
        if is_dataclass(types[key]):
            if value is None:  # A section whose lines are all commented out.
                del settings[key]
            elif not isinstance(value, dict):
                raise UserError(
                    f"{prefix}{key} is a section. Set its keys, such as {known_keys(types[key], key + '.')[0]}."
                )
            else:
                _check_keys(root, value, types[key], f"{prefix}{key}.")
        elif value is None and type(None) not in get_args(types[key]):
            raise UserError(f"{prefix}{key} has no value. Give it one, or leave the key out.")


def _construct(kind: Any, values: Settings) -> Any:
    sections = {field.name: field.type for field in fields(kind) if is_dataclass(field.type)}
    return kind(
        **{key: _construct(sections[key], value) if key in sections else value for key, value in values.items()}
    )
