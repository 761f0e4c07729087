"""Libraries that only some formats need."""

from importlib import import_module
from typing import Any

from vitpe.errors import UserError


def import_extra(module: str, extra: str, task: str = "Reading this") -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(f"{task} needs {module}. Run: pip install 'vitpe[{extra}]'") from error
