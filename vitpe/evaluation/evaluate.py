"""`vitpe.evaluate`: which size can I run at, by which method, and do I need to fine-tune?"""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from vitpe.checkpoints.load import ModelLike, open_source
from vitpe.choices import ALL_METHODS, check_methods
from vitpe.config.resolve import resolve_data
from vitpe.data.config import DataConfig
from vitpe.data.depth import require_unclipped
from vitpe.data.holdout import choose_splits
from vitpe.data.readers.dataset import data_settings, read_dataset, read_test_split
from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError
from vitpe.evaluation.auto import calibration_images
from vitpe.evaluation.next_step import Context
from vitpe.evaluation.report.files import FILES
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.scoring import HALF_TO_TWICE, score
from vitpe.evaluation.seen_images import complete_record
from vitpe.models.vit import ViT
from vitpe.sizes import Size, SizeLike, format_size, parse_size, scaled_sizes
from vitpe.utils import distributed
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.hardware import choose_hardware, launch
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import lock_dir
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)


@restore_global_state()
def evaluate(
    model: ModelLike | Sequence[ModelLike],
    data: Any = None,
    *,
    sizes: Sequence[SizeLike] = (),
    methods: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    knn: bool = False,
    mask_logits: bool = False,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
    devices: int | None = None,
    num_nodes: int = 1,
) -> Results:
    """Score a model across sizes and methods, as `vitpe eval` does. The model is left as it was.

    Args:
        model: A model or a SOURCE, or a list of them, of which the first is the reference for the rest.
        data: A datamodule, a folder, a data set's name or `data` settings. By default, what the model was trained with.
            Its validation split is scored, without the images that the model learned from or was chosen by.
        sizes: By default, half to twice the native size.
        methods: By default, the model's own convention, crop, auto and rescale.
        out: A folder to save the results in.
        calibration: Images on which auto chooses its settings. By default, the training split.
        knn: Score by nearest neighbours even if the model has a head.
        mask_logits: Rule out the outputs for classes that the data lacks.
        native_size: The size at which the model is taken to be at home.
        architecture: The `name`, `args` and `grid` of a file of weights that does not describe itself.
        device: auto, cpu, cuda, cuda:N or mps.
        precision: auto, bf16-mixed, 16-mixed or 32-true.
        devices: Share the images among this many devices on each node. As in Lightning, each runs your script again.
        num_nodes: Machines, for a job that SLURM starts.
    """
    methods = [methods] if isinstance(methods, str) else list(methods)
    methods = ALL_METHODS if methods == ["all"] else methods
    check_methods(list(methods))
    wanted = [parse_size(size) for size in ([sizes] if isinstance(sizes, int | str) else sizes)]
    said, hardware = data_settings(data), choose_hardware(device, precision)
    hardware = hardware if devices is None else launch(hardware, devices, num_nodes)

    with nullcontext() if out is None else lock_dir(out, FILES) as folder:
        given: Any = model if isinstance(model, list | tuple) else [model]
        loaded = [
            distributed.rank_zero_first(
                partial(open_source, each, architecture, said, native_size if place == 0 else None)
            )
            for place, each in enumerate(dict.fromkeys(given))
        ]
        models: dict[str, ViT] = {}
        for place, source in enumerate(loaded, start=1):
            name = shareable_name(source.name)
            models[f"{name} ({place})" if name in models else name] = source.model
        first = loaded[0].model
        around = filter(first.takes, scaled_sizes(first.spec.size, first.patch, HALF_TO_TWICE))
        wanted = wanted or [*around, *(each.spec.size for each in models.values())]
        for source in loaded:
            logger.info(source.report())
        _check_sizes(list(models.values()), wanted, methods)

        config = resolve_data([source.model.provenance for source in loaded], said)
        splits = _choose_scored(list(models.values()), config, said, knn)
        images = splits.train if splits.train and len(splits.train) >= 8 else None
        if calibration is not None:
            images = calibration_images(os.fspath(calibration), config.root)
        methods = methods or [first.spec.method, "crop", "auto", "rescale"]
        hardware = hardware.suited_to(*models.values())
        logger.info(f"Running on {hardware.explained}.")
        in_memory = [name for name, source in zip(models, loaded, strict=True) if source.in_memory]
        context = Context(
            in_memory,
            {
                "model": architecture or {},
                "data": said,
                "native_size": native_size and format_size(parse_size(native_size)),
            },
            {name: source.name for name, source in zip(models, loaded, strict=True)},
        )
        results = score(
            models, splits, config, hardware, wanted, methods, images, knn=knn, mask_logits=mask_logits, context=context
        )
        if folder is not None:
            try:
                distributed.run_on_rank_zero(lambda: results.write_into(folder))
            except UserError:
                logger.info(str(results))
                raise
    return results


def _check_sizes(models: list[ViT], sizes: list[Size], methods: Sequence[str]) -> None:
    if not methods or set(methods) - {"patch", "rescale"}:
        for model in models:
            for size in sizes:
                model.grid_at(size)


def _choose_scored(models: list[ViT], config: DataConfig, said: Settings, knn: bool) -> DatasetSplits:
    """Read the data, and keep the holdout of the first model that has one, unless the user asks for none."""
    splits = read_dataset(config)
    wants_all = said.get("holdout") == 0
    for model in models:
        require_unclipped(splits, config, model)
        is_elsewhere = (model.provenance.data or {}).get("dataset") != splits.location
        if wants_all and is_elsewhere:
            continue
        if complete_record(model, splits, config) and is_elsewhere:
            line = (
                f"{model.provenance.name} has no record of its images, so these are taken for a copy of its data. "
                "If they are new, add --data.holdout 0 to score them all."
            )
            splits = replace(splits, notes=(*splits.notes, line))
    if splits.train and splits.val and not said.get("holdout") and any(model.provenance.selected for model in models):
        # The validation images chose the weights, so the last split that the data has is the one to score.
        config = replace(config, holdout=0.0)
        splits = replace(splits, val=read_test_split(config, splits.classes) or splits.val)
    records = [model.provenance.images for model in models if model.provenance.images and not wants_all]
    by_neighbours = bool(splits.classes) and (knn or any(not model.spec.classes for model in models))
    return choose_splits(splits, config, by_neighbours, next(iter(records), None))
