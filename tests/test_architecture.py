"""The rules of docs/contributing.md that can be read off the source: what imports what, and what is documented."""

import ast
import importlib
import re
import tomllib
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "vitpe"
# Each may import only those that follow it.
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
# Below every layer.
SHARED_MODULES = ["choices", "errors", "preprocessing", "sizes"]
PROPERTY_DECORATOR = re.compile(r"property|cached_property|\w+\.setter")


def python_files(folder, pattern="*.py"):
    """Return the Python files under a folder. There must be some, or a check of them would pass unseen."""
    paths = sorted(folder.rglob(pattern))
    assert paths, f"{folder} holds no {pattern}"
    return paths


def files_matching(pattern, folder=PACKAGE):
    """Return the files in which a regular expression is found, relative to the package."""
    paths = [path for path in python_files(folder) if re.search(pattern, path.read_text())]
    return {path.relative_to(PACKAGE).as_posix() for path in paths}


@cache
def parse(path):
    return ast.parse(path.read_text())


@cache
def imported_names(path):
    """Return the full dotted names that a file imports anywhere. `from a import b` gives "a.b"."""
    names = set()
    for node in ast.walk(parse(path)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


def forbidden_imports(paths, forbidden_packages):
    """Return a line for each import, in these files, of anything in these packages."""
    prefixes = tuple(f"{package}." for package in forbidden_packages)
    lines = []
    for path in paths:
        for name in sorted(imported_names(path)):
            if f"{name}.".startswith(prefixes):
                lines.append(f"{path.relative_to(ROOT)} imports {name}")
    return lines


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


# Imports


def test_every_package_and_top_level_module_has_its_place():
    top_level = {path.relative_to(PACKAGE).with_suffix("").parts[0] for path in python_files(PACKAGE)}
    assert top_level == {"__init__", "__main__", *LAYERS, *SHARED_MODULES}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    layers_above = [f"vitpe.{name}" for name in LAYERS[: LAYERS.index(layer)]]
    # transformers is optional, so it is imported through `import_extra`.
    assert forbidden_imports(python_files(PACKAGE / layer), [*layers_above, "transformers"]) == []


def test_the_shared_modules_import_no_layer():
    paths = [PACKAGE / f"{name}.py" for name in SHARED_MODULES]
    assert forbidden_imports(paths, [f"vitpe.{layer}" for layer in LAYERS]) == []


def test_data_imports_no_model():
    assert forbidden_imports(python_files(PACKAGE / "data"), ["vitpe.models", "vitpe.position"]) == []


def test_position_imports_no_library_above_torch():
    assert forbidden_imports(python_files(PACKAGE / "position"), ["timm", "lightning", "torchvision"]) == []


def test_nothing_imports_a_test_file():
    test_modules = [module_name(path) for path in python_files(ROOT / "tests", "test_*.py")]
    assert forbidden_imports(python_files(ROOT / "tests"), test_modules) == []


def test_a_forbidden_import_is_found():
    lines = forbidden_imports([PACKAGE / "training/train.py"], ["vitpe.utils.distributed", "vitpe.dat"])
    assert lines == ["vitpe/training/train.py imports vitpe.utils.distributed"]


def test_a_wheel_gets_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {module_name(path.parent) for path in python_files(PACKAGE)}
    assert packages <= set(listed)


# Knowledge that stays in one place


def test_only_the_adapters_know_the_backbones_attributes():
    pattern = r"\.backbone\.(?!state_dict|group_matcher|pretrained_cfg)[a-z_]+"
    assert files_matching(pattern) == {"models/adapters.py", "models/naflex.py"}


def test_only_one_module_chooses_pillows_filters():
    assert files_matching(r"Image\.Resampling") == {"data/resize.py"}


def test_nothing_uses_the_trainers_private_attributes():
    assert files_matching(r"trainer\._|_connector") == set()


def test_code_that_is_compiled_uses_no_einops():
    """A compiled graph would depend on einops' global cache, and be compiled again whenever that grows."""
    users = set()
    for layer in ("training", "data", "models", "position"):
        users |= files_matching("einops", PACKAGE / layer)
    assert users == {"position/sequence.py"}


# Docstrings


def undocumented_names(path):
    """Yield the dotted names of the module, the classes and the public functions in a file that lack a docstring."""
    module = module_name(path)
    if not ast.get_docstring(parse(path)):
        yield module
    for node in parse(path).body:
        if is_undocumented_function(node):
            yield f"{module}.{node.name}"
        elif isinstance(node, ast.ClassDef):
            if not ast.get_docstring(node):
                yield f"{module}.{node.name}"
            for method in filter(is_undocumented_function, node.body):
                if not is_override(module, node.name, method.name):
                    yield f"{module}.{node.name}.{method.name}"


def is_undocumented_function(node):
    if not isinstance(node, ast.FunctionDef) or node.name.startswith("_"):
        return False
    is_property = any(PROPERTY_DECORATOR.fullmatch(ast.unparse(decorator)) for decorator in node.decorator_list)
    return not is_property and not ast.get_docstring(node)


def is_override(module, class_name, method_name):
    """Return whether a base class has the method, and so documents it, as Lightning does its hooks."""
    bases = getattr(importlib.import_module(module), class_name).__mro__[1:]
    return any(method_name in vars(base) for base in bases)


def test_every_module_class_and_public_function_has_a_docstring():
    names = [name for path in python_files(PACKAGE) for name in undocumented_names(path)]
    assert not names, f"No docstring: {', '.join(names)}"
