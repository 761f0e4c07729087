"""vitpe uses a few private names of torch, so it allows only the versions with which these tests have passed."""

import ast
import pkgutil
import tomllib
from pathlib import Path

import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def dotted_names(path):
    """Yield each dotted name that a file uses or imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_private_torch_name(name):
    is_attribute_of_a_call = "(" in name
    return name.startswith("torch.") and "._" in name and not is_attribute_of_a_call


def allowed_torch_versions():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    specifiers = {requirement.name: requirement.specifier for requirement in map(Requirement, dependencies)}
    return specifiers["torch"]


def test_every_private_name_exists_in_this_torch():
    names = set()
    for path in (ROOT / "vitpe").rglob("*.py"):
        names.update(filter(is_private_torch_name, dotted_names(path)))
    assert "torch._dynamo.maybe_mark_dynamic" in names
    for name in names:
        pkgutil.resolve_name(name)


def test_this_torch_is_allowed():
    assert allowed_torch_versions().contains(torch.__version__, prereleases=True)


def test_the_allowed_versions_end_at_the_newest_that_the_docs_call_tested():
    allowed = allowed_torch_versions()
    newest_minor = max(minor for minor in range(100) if f"2.{minor}" in allowed)
    assert f"torch 2.9 to 2.{newest_minor}." in (ROOT / "docs/limits.md").read_text()
