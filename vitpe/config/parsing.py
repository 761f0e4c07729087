"""Reading YAML config files, the user's or the shipped ones, into nested settings."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from vitpe.data.in_memory import holds_data, to_dataset_setting
from vitpe.errors import UserError, first_line
from vitpe.utils.settings import Settings, deep_merge, flatten, to_jsonable, unflatten

ConfigFiles = str | os.PathLike[str] | Mapping[str, Any] | Sequence[str | os.PathLike[str]] | None

MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_DEPTH = 8

_PACKAGE_DIR = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout has them beside it.
SHIPPED_CONFIG_DIR = _PACKAGE_DIR / "configs"
if not SHIPPED_CONFIG_DIR.is_dir():
    SHIPPED_CONFIG_DIR = _PACKAGE_DIR.parent / "configs"

# A no-break space in a line's indentation or after a key's colon, and so not inside a value or a comment.
_MISPLACED_NO_BREAK_SPACE = re.compile(r"""^( *|[^#"'\n]*:)\xa0""", re.MULTILINE)
_DECIMAL_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")


def read_settings(files: ConfigFiles, overrides: Mapping[str, Any] | None = None) -> Settings:
    """Read configs and merge them in order, with the overrides last. No defaults are filled in.

    Args:
        files: A path or a shipped config's name, a list of those, a mapping of settings, or None.
        overrides: Settings that win over the files. Their keys may be dotted. As in a mapping of settings,
            `data.dataset` may be a dataset or a mapping of them, which the caller has to keep alive.
    """
    if overrides is not None and not isinstance(overrides, Mapping):
        raise UserError('The overrides are a dictionary of settings. Give your data as {"data.dataset": ...}.')
    configs = [files] if isinstance(files, str | os.PathLike | Mapping) else files
    layers = []
    for config in configs or ():
        if isinstance(config, Mapping):
            layers.append(_from_mapping(config))
        else:
            layers.append(read_config(Path(config)))
    layers.append(_from_mapping(overrides or {}))
    return to_jsonable(deep_merge(*layers))


def _from_mapping(mapping: Mapping[str, Any]) -> Settings:
    """Expand dotted keys, and put a token in place of a dataset, so that a later layer replaces its splits whole."""
    settings = unflatten(mapping)
    section = settings.get("data")
    if isinstance(section, dict) and holds_data(section.get("dataset")):
        section["dataset"] = to_dataset_setting(section["dataset"])
    elif holds_data(section):
        raise UserError("data is a section of settings. Give a dataset, or a mapping of splits, as data.dataset.")
    for key, value in flatten(settings):
        if holds_data(value):
            raise UserError(
                f"{key} cannot be a {type(value).__name__}. Give a dataset, or its splits, as data.dataset."
            )
    return settings


def read_config(name: str | Path) -> Settings:
    """Read one config, by its path or else by a shipped config's name, and expand its dotted keys."""
    path = _find_config(name)
    content = _load_yaml(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. A config has lines such as 'size: 32'.")
    variants = content.get("variants")
    if not isinstance(variants, dict):
        return unflatten(content)

    # The name of a variant for `compare` is no config key, so a dot in it must not be expanded.
    settings = unflatten(content | {"variants": {}})
    settings["variants"] = {
        str(variant): unflatten(overrides) if isinstance(overrides, dict) else overrides
        for variant, overrides in variants.items()
    }
    return settings


def _find_config(name: str | Path) -> Path:
    candidates = (
        Path(name).expanduser(),
        SHIPPED_CONFIG_DIR / name,
        SHIPPED_CONFIG_DIR / f"{name}.yaml",
        SHIPPED_CONFIG_DIR.parent / name,  # For "configs/quickstart.yaml" from any folder.
    )
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    shipped_names = sorted(path.name for path in SHIPPED_CONFIG_DIR.glob("*.yaml"))
    raise UserError(f"There is no config '{name}'. Give a file's path, or one of: {', '.join(shipped_names)}.")


def _load_yaml(path: Path) -> Any:
    """Parse a YAML file, or raise a one-line UserError that has the line number where there is one."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than a config may be, {MAX_CONFIG_BYTES:,} bytes. Give a YAML config.")
    try:
        return yaml.load(path.read_bytes(), _ConfigLoader)
    except (yaml.YAMLError, OSError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}, line {mark.line + 1}" if mark else str(path)
        problem = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"Cannot read {location}: {problem}. Correct the YAML.") from error


class _ConfigLoader(yaml.SafeLoader):
    """A safe YAML loader that refuses likely mistakes and unbounded input, and reads numbers as people mean them."""

    depth = 0

    def check_printable(self, data: str) -> None:
        """Also refuse a no-break space where a plain one belongs, as in text that was pasted from a web page."""
        super().check_printable(data)
        # YAML would take it for a letter, and then blame something else.
        match = _MISPLACED_NO_BREAK_SPACE.search(data)
        if match is not None:
            line = data.count("\n", 0, match.start()) + 1
            raise ValueError(f"line {line} has a no-break space (U+00A0) where a plain space belongs")

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose the next node, refusing deep nesting, an alias of a collection and a repeated key."""
        event: Any = self.peek_event()
        if self.depth > MAX_CONFIG_DEPTH:
            raise _yaml_error(f"nested past the limit, {MAX_CONFIG_DEPTH}", event.start_mark)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        # Aliases of aliases can stand for billions of values.
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            raise _yaml_error("an alias may stand only for a single value", event.start_mark)
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
        return node

    def construct_decimal_int(self, node: Any) -> int | str:
        """Read 032 as 32, and leave 0x48 and 1:30:00 as text. YAML 1.1 reads them in base 8, 16 and 60."""
        return int(node.value) if _DECIMAL_INTEGER.fullmatch(node.value) else node.value

    def construct_date_as_text(self, node: Any) -> str:
        """Leave a value that looks like a date as text."""
        return node.value


_ConfigLoader.add_constructor("tag:yaml.org,2002:int", _ConfigLoader.construct_decimal_int)
_ConfigLoader.add_constructor("tag:yaml.org,2002:timestamp", _ConfigLoader.construct_date_as_text)


def _check_unique_keys(mapping: yaml.MappingNode) -> None:
    """Refuse a repeated key, whose second value YAML would silently let replace the first."""
    seen = set()
    for key_node, _ in mapping.value:
        key = str(key_node.value)
        if key in seen:
            raise _yaml_error(f"'{key}' is set twice", key_node.start_mark)
        seen.add(key)


def _yaml_error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
