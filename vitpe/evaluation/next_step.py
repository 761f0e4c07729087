"""The command with which a sweep's advice ends."""

import json
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field

from vitpe.choices import ADAPT_MIN_IMAGES
from vitpe.data.config import PREPROCESSING_KEYS
from vitpe.evaluation.recommend import Advice, export_flags, export_settings
from vitpe.evaluation.results import SweepResults
from vitpe.models.vit import ViT
from vitpe.sizes import format_size
from vitpe.utils.atomic import unused_folder
from vitpe.utils.run_folder import short_name
from vitpe.utils.settings import Settings, flatten

_ONLY_FOR_SCORING = ("limit_val", "batch_size", "balance", "cache", "cache_side")


@dataclass(frozen=True)
class Context:
    """What a command needs to mean what the sweep meant.

    Attributes:
        in_memory: The names of the models that no command can open.
        said: The user's `model` and `data` settings, and `native_size`.
        sources: The SOURCE behind each model's name, where the name leaves out its path.
    """

    in_memory: Collection[str] = ()
    said: Settings = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)


def next_step(
    advice: Advice, results: SweepResults, model: ViT, context: Context, limited: bool, to_learn_from: int
) -> str:
    """`limited` is whether data.limit_val left images unscored."""
    row, size = advice.row, format_size(advice.row.size)
    said = {key: value for key, value in flatten(context.said) if value not in (None, {})}

    def command(name: str, *words: str, without: Collection[str] = ()) -> str:
        kept = {key: value for key, value in said.items() if key.removeprefix("data.") not in without}
        flags = [
            word
            for key, value in kept.items()
            for word in (f"--{key}", value if isinstance(value, str) else json.dumps(value))
        ]
        return f"Next: {shlex.join(['vitpe', name, context.sources.get(row.source, row.source), *words, *flags])}"

    python = bool({row.source, results.native.source} & set(context.in_memory))
    if advice.verdict == "unclear" and limited:
        count = advice.images_needed or 10 * results.images
        words = ("--sizes", size, "--methods", row.method, "--data.limit_val", str(count))
        return (
            f"Next: evaluate again with limit_val={count}" if python else command("eval", *words, without=["limit_val"])
        )
    if advice.verdict == "unclear":
        # Training is advised only after a clear loss. The native size is the one that is known to hold.
        row = results.native
        size = format_size(row.size)
    if advice.verdict != "loses":
        # timm cannot hold a relative scheme.
        onnx = model.relative is not None
        if python:
            into = "folder, 'onnx'" if onnx else "folder"
            keywords = ", ".join(f"{key}={value!r}" for key, value in export_settings(row).items())
            return f"Next: vitpe.export(model, {into}, {keywords})"
        data_keys = {key.removeprefix("data.") for key in said if key.startswith("data.")} - set(PREPROCESSING_KEYS)
        return command(
            "export",
            *export_flags(row),
            *["--format", "onnx"] * onnx,
            "--out",
            str(unused_folder(f"{short_name(row.source)}_{size}")),
            without=data_keys,
        )
    job = (
        "adapt"
        if model.relative is None and to_learn_from >= ADAPT_MIN_IMAGES and row.size != model.size
        else "finetune"
    )
    if python:
        return (
            f"Next: vitpe.adapt(model, data, size='{size}')"
            if job == "adapt"
            else f"Next: vitpe.finetune(model, {{'size': '{size}'}})"
        )
    return command(job, "--size", size, without=_ONLY_FOR_SCORING if job == "adapt" else ["native_size"])
