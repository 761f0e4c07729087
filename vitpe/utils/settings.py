"""Merging config overrides, and validating them against a dataclass.

`Settings` are nested dictionaries that hold only the keys that were set, with no defaults. `deep_merge` combines them,
and `build_config` turns the result into a config dataclass. A *section* is a field that is itself a dataclass.
"""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, cast, get_args

import docstring_parser
from jsonargparse import ArgumentError, ArgumentParser

from vitpe.errors import UserError, did_you_mean

Settings = dict[str, Any]
ConfigT = TypeVar("ConfigT")


def build_config(config_class: type[ConfigT], settings: Settings) -> ConfigT:
    """Build a config dataclass from settings, with its defaults for the keys that they leave out.

    Raises:
        UserError: If a key is unknown, or a value has the wrong type or fails the dataclass's own checks.
    """
    settings = _validate_keys(config_class, to_jsonable(settings), root_class=config_class)
    parser = _cached_parser(cast(type, config_class))
    try:
        values = parser.parse_object(settings).as_dict()
    except ArgumentError as error:
        raise UserError(format_parser_error(error)) from error
    return _instantiate(config_class, values)


def deep_merge(*layers: Settings) -> Settings:
    """Merge nested dictionaries key by key into a new one. Later layers win."""
    merged: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            if not isinstance(value, dict):
                merged[key] = value
            elif isinstance(merged.get(key), dict):
                merged[key] = deep_merge(merged[key], value)
            else:
                # A copy, so that the result shares no dictionary with a layer.
                merged[key] = deep_merge(value)
    return merged


def flatten(settings: Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested settings with its dotted key, such as `("optim.lr", 1e-3)`."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def unflatten(settings: Mapping[Any, Any]) -> Settings:
    """Expand dotted keys at any depth, so that `{"optim.lr": 1e-3}` becomes `{"optim": {"lr": 1e-3}}`."""
    layers = []
    for key, value in settings.items():
        nested = unflatten(value) if isinstance(value, Mapping) else value
        for name in reversed(str(key).split(".")):
            nested = {name: nested}
        layers.append(nested)
    return deep_merge(*layers)


def to_jsonable(settings: Settings) -> Settings:
    """Copy settings as YAML or JSON would give them back: tuples as lists, paths as text, NumPy numbers as Python's."""

    def convert(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        raise UserError(f"A setting cannot be {value!r}, which no file could store. Give a number, text or a list.")

    return json.loads(json.dumps(settings, default=convert))


def config_keys(config_class: Any, prefix: str = "") -> list[str]:
    """Return the dotted key of every field of a config dataclass and of its sections, each after `prefix`."""
    keys = []
    for field in fields(config_class):
        if is_dataclass(field.type):
            keys += config_keys(field.type, f"{prefix}{field.name}.")
        else:
            keys.append(prefix + field.name)
    return keys


def field_docs(config_class: Any) -> dict[str, str]:
    """Return each field's description on one line, from the docstrings of a dataclass and of its bases."""
    descriptions = {}
    for base in config_class.__mro__[:-1]:
        for parameter in docstring_parser.parse(base.__doc__ or "").params:
            descriptions[parameter.arg_name] = " ".join((parameter.description or "").split())
    return descriptions


def unknown_key_error(key: str, known_keys: list[str]) -> UserError:
    """Return the error for an unknown key. It suggests that name in another section, or else a similar key."""
    # Other tools take the images as --data, which here is a section.
    name = "dataset" if key == "data" else key.split(".")[-1]
    same_name = [known for known in known_keys if known.split(".")[-1] == name]
    suggestion = did_you_mean(same_name[0], same_name) if same_name else did_you_mean(key, known_keys)
    return UserError(f"Unknown key {key}.{suggestion} --help lists the keys.")


def format_parser_error(error: ArgumentError) -> str:
    """Shorten jsonargparse's message to one line that has the key, the expected type and the given value."""
    heading, *details = (line.strip() for line in str(error).splitlines())
    # For a union, two lines give its types and the last gives the value. Those between can run to a page.
    if len(details) > 3:
        details = [*details[:2], details[-1]]
    return f"{heading} {'. '.join(details)}".rstrip()


@cache
def _cached_parser(config_class: type) -> ArgumentParser:
    """Return a parser for a dataclass's fields. Building one takes far longer than parsing with it."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(config_class, sub_configs=False)
    return parser


def _validate_keys(config_class: Any, settings: Settings, root_class: Any, prefix: str = "") -> Settings:
    """Refuse unknown keys and missing values, and return the settings without their empty sections.

    Args:
        config_class: The dataclass of the section to check.
        settings: That section's settings.
        root_class: The whole config's dataclass, whose keys are suggested in place of an unknown one.
        prefix: The section's dotted name, such as "optim.".
    """
    field_types = {field.name: field.type for field in fields(config_class)}
    validated = {}
    for key, value in settings.items():
        if key not in field_types:
            raise unknown_key_error(prefix + key, config_keys(root_class))
        field_type = field_types[key]
        if not is_dataclass(field_type):
            if value is None and type(None) not in get_args(field_type):
                raise UserError(f"{prefix}{key} has no value. Give it one, or leave the key out.")
            validated[key] = value
        elif isinstance(value, dict):
            validated[key] = _validate_keys(field_type, value, root_class, f"{prefix}{key}.")
        elif value is not None:  # YAML gives None for a section whose lines are all commented out.
            example = config_keys(field_type, f"{key}.")[0]
            raise UserError(f"{prefix}{key} is a section. Set its keys, such as {example}.")
    return validated


def _instantiate(config_class: Any, values: Settings) -> Any:
    """Create a dataclass and its sections from nested values that have been validated."""
    field_types = {field.name: field.type for field in fields(config_class)}
    arguments = dict(values)
    for key, value in values.items():
        if is_dataclass(field_types[key]):
            arguments[key] = _instantiate(field_types[key], value)
    return config_class(**arguments)
