"""vitpe uses a few private names of torch, so it allows only the versions with which these tests have passed."""

import ast
import pkgutil
import tomllib
from pathlib import Path

import torch
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def private_names():
    """Yield each dotted name in the source that has a private part and begins with torch."""
    for path in (ROOT / "vitpe").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Attribute):
                names = [ast.unparse(node)]
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name for name in names if name.startswith("torch.") and "._" in name and "(" not in name)


def test_every_private_name_exists_in_this_torch():
    names = set(private_names())
    assert "torch._dynamo.maybe_mark_dynamic" in names
    for name in names:
        pkgutil.resolve_name(name)


def test_the_allowed_versions_end_at_the_newest_that_the_docs_call_tested():
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    (allowed,) = (requirement.specifier for requirement in requirements if requirement.name == "torch")
    newest = max(minor for minor in range(100) if f"2.{minor}" in allowed)
    assert f"torch 2.9 to 2.{newest}." in (ROOT / "docs/limits.md").read_text()
    assert allowed.contains(torch.__version__, prereleases=True)
