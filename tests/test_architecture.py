import ast
import re
import tomllib
from pathlib import Path

import pytest

import vitpe

PACKAGE = Path(vitpe.__file__).parent
LAYERS = [
    "cli",
    "adaptation",
    "training",
    "exporters",
    "evaluation",
    "analysis",
    "report",
    "checkpoints",
    "config",
    "data",
    "models",
    "position",
    "utils",
]


def imported_by(layer):
    nodes = (node for path in (PACKAGE / layer).rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    modules = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules |= {node.module} if isinstance(node, ast.ImportFrom) else {alias.name for alias in node.names}
    return {module.removeprefix("vitpe.").partition(".")[0] for module in modules}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    assert not imported_by(layer) & {*LAYERS[: LAYERS.index(layer)], "transformers"}


def test_a_wheel_gets_every_package():
    listed = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {".".join(path.parent.relative_to(PACKAGE.parent).parts) for path in PACKAGE.rglob("*.py")} <= set(listed)


def test_data_knows_no_model_and_position_no_timm():
    assert not imported_by("data") & {"model", "position"}
    assert not imported_by("position") & {"timm", "lightning", "torchvision"}


def test_only_the_adapter_knows_the_backbones_attributes_and_only_one_module_resizes_pixels():
    def holding(pattern):
        return {path.name for path in PACKAGE.rglob("*.py") if re.search(pattern, path.read_text())}

    assert holding(r"\.backbone\.(?!state_dict|group_matcher|pretrained_cfg)[a-z_]+") <= {
        "adapter.py",
        "naflex.py",
        "bare_reader.py",
    }
    assert holding(r"Image\.Resampling") == {"resize.py"}
    assert not holding(r"trainer\._|_connector")


def test_code_that_is_compiled_uses_no_einops():
    """A compiled graph would depend on einops' global cache, and be compiled again whenever that grows."""
    paths = [path for layer in ("model", "data", "position", "training") for path in (PACKAGE / layer).rglob("*.py")]
    assert [path.name for path in paths if "einops" in path.read_text()] == ["sequence.py"]
