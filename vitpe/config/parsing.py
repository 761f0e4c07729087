"""Reading a YAML config, the user's or a shipped one."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from vitpe.errors import UserError, first_line
from vitpe.utils.settings import Settings, deep_merge, to_jsonable, unflatten

MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_DEPTH = 8
_PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


ConfigFiles = str | os.PathLike[str] | Mapping[str, Any] | Sequence[str | os.PathLike[str]] | None


def read_settings(files: ConfigFiles, overrides: Mapping[str, Any] | None = None) -> Settings:
    """What the user said: each config in turn, and then the overrides, whose keys may be dotted."""
    listed = [files] if isinstance(files, str | os.PathLike | Mapping) else files or ()
    layers = (unflatten(each) if isinstance(each, Mapping) else read_config(Path(each)) for each in listed)
    return to_jsonable(deep_merge(*layers, unflatten(overrides or {})))


def read_config(name: str | Path) -> Settings:
    """From a path, else from the shipped config of that name."""
    candidates = (Path(name).expanduser(), SHIPPED / name, SHIPPED / f"{name}.yaml", SHIPPED.parent / name)
    path = next((candidate for candidate in candidates if candidate.is_file()), None)
    if path is None:
        shipped = sorted(path.name for path in SHIPPED.glob("*.yaml"))
        raise UserError(f"There is no config '{name}'. Give a file's path, or one of: {', '.join(shipped)}.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is larger than a config may be, {MAX_CONFIG_BYTES:,} bytes. Give a YAML config.")
    try:
        content = yaml.load(path.read_bytes(), _ConfigLoader)
    except (yaml.YAMLError, OSError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where, problem = f", line {mark.line + 1}" if mark else "", getattr(error, "problem", None)
        raise UserError(f"Cannot read {path}{where}: {problem or first_line(error)}. Correct the YAML.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no settings. A config has lines such as 'size: 32'.")
    if isinstance(variants := content.get("variants"), dict):
        # A variant's name is no key, and may hold a dot.
        named = {str(name): unflatten(own) if isinstance(own, dict) else own for name, own in variants.items()}
        return unflatten(content | {"variants": {}}) | {"variants": named}
    return unflatten(content)


class _ConfigLoader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would silently let replace the first, and limits nesting."""

    depth = 0

    def check_printable(self, data: str) -> None:
        super().check_printable(data)
        # Text pasted from a web page: YAML takes this character for a letter, and then blames something else.
        if pasted := re.search(r"""^( *|[^#"'\n]*:)\xa0""", data, re.MULTILINE):
            line = data.count("\n", 0, pasted.start()) + 1
            raise ValueError(f"line {line} has a no-break space (U+00A0) where a plain space belongs")

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        mark = event.start_mark
        if self.depth > MAX_CONFIG_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"nested past the limit, {MAX_CONFIG_DEPTH}", mark)
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        # Aliases of aliases can stand for billions of values.
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(None, None, "an alias may stand only for a single value", mark)
        seen = set()
        pairs: Any = node.value if isinstance(node, yaml.MappingNode) else ()
        for key, _ in pairs:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is set twice", key.start_mark)
            seen.add(str(key.value))
        return node


def _integer(loader: yaml.SafeLoader, node: Any) -> int | str:
    # YAML 1.1 reads 032 as octal, 0x48 as hexadecimal and 1:30:00 in base 60.
    return int(node.value) if re.fullmatch(r"[-+]?\d+(_\d+)*", node.value) else node.value


_ConfigLoader.add_constructor("tag:yaml.org,2002:int", _integer)
_ConfigLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
