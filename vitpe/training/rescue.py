"""Saving a job's weights elsewhere when its folder has gone from under it."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from vitpe.checkpoints import native
from vitpe.errors import RetryableError
from vitpe.models.vit import ViT
from vitpe.utils import distributed
from vitpe.utils.atomic import unused_folder, write_atomically
from vitpe.utils.run_folder import command
from vitpe.utils.settings import Settings


@contextmanager
def rescuing(model: ViT, folder: Path, recipe: Settings | None = None) -> Iterator[None]:
    try:
        yield
    except RetryableError as error:
        if folder.is_dir() or distributed.rank() != 0:
            raise
        description = native.describe(model, "last", {"recipe": recipe or model.provenance.recipe})
        state = {f"model.{key}": value.cpu() for key, value in model.state_dict().items()}
        torch.save({"state_dict": state, native.KEY: description}, content := io.BytesIO())
        for place in (folder.parent, Path(tempfile.gettempdir())):
            with suppress(RetryableError):
                path = unused_folder(str(place / f"{folder.name}-rescued")) / "weights.ckpt"
                write_atomically(path, content.getbuffer())
                lost = RetryableError(f"{folder} is no longer a folder. The latest weights are saved in {path}.")
                lost.then = f"To start from them: {command('finetune', path)}"
                break
        else:
            raise
        raise lost from error
