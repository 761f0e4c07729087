"""`vitpe eval`: which size can I run at, by which method, and do I need to fine-tune?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vitpe import ranks
from vitpe.choices import ALL_METHODS, check_methods
from vitpe.console import note
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import choose_splits, locate, read_dataset
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.hardware import choose_hardware
from vitpe.launch import launch
from vitpe.model.vit import ViT
from vitpe.report.files import FILES, write_results
from vitpe.settings import Settings
from vitpe.sizes import Size, SizeLike, parse_size, scaled_sizes
from vitpe.transfer.results import Results
from vitpe.workflows.folders import free_folder, short_name
from vitpe.workflows.moves import calibration_images
from vitpe.workflows.scoring import HALF_TO_TWICE, score
from vitpe.workflows.sources import data_for, open_source, overlap_warning


def evaluate(
    sources: Sequence[str],
    *,
    sizes: Sequence[SizeLike] = (),
    methods: Sequence[str] = (),
    out: str | None = None,
    data: Settings | None = None,
    model: Settings | None = None,
    native_size: SizeLike | None = None,
    calibration: str | None = None,
    knn: bool = False,
    mask_logits: bool = False,
    device: str = "auto",
    precision: str = "auto",
    devices: int = 1,
    num_nodes: int = 1,
) -> tuple[Results, Path]:
    methods = ALL_METHODS if list(methods) == ["all"] else methods
    check_methods(list(methods))
    wanted = [parse_size(size) for size in sizes]
    if data and "dataset" in data:
        locate(data["dataset"])
    hardware = launch(choose_hardware(device, precision), devices, num_nodes)
    folder = ranks.on_first(lambda: free_folder(out, f"reports/{short_name(sources[0])}", FILES))

    loaded = [
        ranks.first_then_rest(partial(open_source, name, model, data, native_size if place == 0 else None))
        for place, name in enumerate(dict.fromkeys(sources))
    ]
    models = {source.name: source.model for source in loaded}
    first = loaded[0].model
    around = filter(first.takes, scaled_sizes(first.spec.size, first.patch, HALF_TO_TWICE))
    wanted = wanted or [*around, *(each.spec.size for each in models.values())]
    for source in loaded:
        note(source.report())
    _check_sizes(list(models.values()), wanted, methods)

    config = data_for(loaded, data)
    splits = read_dataset(config)
    by_neighbours = bool(splits.classes) and (knn or any(not model.spec.classes for model in models.values()))
    splits = choose_splits(splits, config, need_both=by_neighbours)
    warnings = [line for source in loaded for line in overlap_warning(source, splits, config)]
    splits = replace(splits, notes=(*splits.notes, *warnings))
    images = _calibration(calibration, splits, config)
    methods = methods or [first.spec.method, "crop", "auto", "rescale"]
    hardware = hardware.suited_to(*models.values())
    note(f"Running on {hardware.explained}.")
    results = score(models, splits, config, hardware, wanted, methods, images, knn=knn, mask_logits=mask_logits)
    ranks.on_first(lambda: write_results(results, folder))
    return results, folder


def _check_sizes(models: list[ViT], sizes: list[Size], methods: Sequence[str]) -> None:
    if not methods or set(methods) - {"patch", "rescale"}:
        for model in models:
            for size in sizes:
                model.grid_at(size)


def _calibration(dataset: str | None, splits: DatasetSplits, config: DataConfig) -> Split | None:
    """The images that the user names, else the training split. Never the images being scored."""
    if dataset is None:
        return splits.train if splits.train and len(splits.train) >= 8 else None
    images, scored = calibration_images(dataset, config.root), splits.val
    if images and scored and images.on_disk and scored.on_disk:
        own = {images.path(index) for index in range(len(images))}
        if any(scored.path(index) in own for index in range(len(scored))):
            raise UserError(f"{dataset} holds images that are being scored. Calibrate on others, or leave it out.")
    return images
