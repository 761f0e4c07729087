"""`vitpe eval`: which size can I run at, by which method, and do I need to fine-tune?"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vitpe import ranks
from vitpe.console import note
from vitpe.data.catalogue import choose_splits, locate, read_catalogue, require_labels
from vitpe.data.class_map import head_outputs
from vitpe.data.config import DataConfig
from vitpe.data.split import Catalogue, Split
from vitpe.errors import UserError
from vitpe.hardware import Hardware, choose_hardware
from vitpe.launch import launch
from vitpe.model.vit import ViT
from vitpe.report.files import FILES, write_results
from vitpe.sizes import Size, SizeLike, parse_size, scaled_sizes
from vitpe.transfer.advice import recommend
from vitpe.transfer.methods import ALL_METHODS, NotApplicable, check_methods
from vitpe.transfer.results import Results
from vitpe.transfer.scores import NEIGHBOURS
from vitpe.transfer.sweep import Subject, Sweep
from vitpe.workflows.folders import free_folder, short_name
from vitpe.workflows.moves import Mover, calibration_images
from vitpe.workflows.settings import Settings
from vitpe.workflows.sources import data_for, open_source

HALF_TO_TWICE = (0.5, 0.75, 1.0, 1.5, 2.0)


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
    around = filter(first.takes, scaled_sizes(first.card.size, first.patch, HALF_TO_TWICE))
    wanted = wanted or [*around, *(each.card.size for each in models.values())]
    for source in loaded:
        note(source.report())
    _check_sizes(list(models.values()), wanted, methods)

    config = data_for(loaded, data)
    catalogue = read_catalogue(config)
    by_neighbours = bool(catalogue.classes) and (knn or any(not model.card.classes for model in models.values()))
    catalogue = choose_splits(catalogue, config, need_both=by_neighbours)
    images = _calibration(calibration, catalogue, config)
    methods = methods or [first.card.method, "crop", "auto", "rescale"]
    note(f"Running on {hardware}.")
    results = score(models, catalogue, config, hardware, wanted, methods, images, knn=knn, mask_logits=mask_logits)
    ranks.on_first(lambda: write_results(results, folder))
    return results, folder


def score(
    models: dict[str, ViT],
    catalogue: Catalogue,
    config: DataConfig,
    hardware: Hardware,
    sizes: Sequence[Size],
    methods: Sequence[str],
    calibration: Split | None = None,
    *,
    knn: bool = False,
    mask_logits: bool = False,
) -> Results:
    """Sweep the catalogue's validation split. Methods that cannot reach a size leave its cell empty."""
    assert catalogue.val is not None
    notes = list(catalogue.notes)
    outputs: dict[str, list[int] | None] = dict.fromkeys(models)
    for name, model in models.items():
        if catalogue.val.labelled and model.card.classes and not knn:
            outputs[name], assumptions = head_outputs(catalogue, model.card.classes, model.card.descriptions)
            notes += assumptions
            if len(catalogue.classes) < len(model.card.classes):
                rest = "are masked" if mask_logits else "are not masked (--mask_logits rules them out)"
                notes.append(
                    f"The data has {len(catalogue.classes)} of the {len(model.card.classes)} classes of {name}, "
                    f"under their original indices. The other logits {rest}."
                )
    if not catalogue.val.labelled:
        notes.append(
            "The images have no labels, so only agreement is scored. For accuracy, put them in class folders or add "
            f"{Path(catalogue.val.folder).name}.txt beside their folder, with a file name and a class on each line."
        )
    elif None in outputs.values() and catalogue.train:
        require_labels(catalogue.train)
        notes.append(
            f"k-NN: the {NEIGHBOURS} nearest of {len(catalogue.train):,} images of '{catalogue.train.name}', "
            "at the same size and by the same method."
        )
    if "auto" in methods:
        notes.append(f"auto calibrated on '{calibration.name}'." if calibration else "auto followed its rule.")

    subjects = []
    for name, model in models.items():
        mover, cells, refusal = Mover(model.to(hardware.device).eval(), hardware, calibration), {}, None
        for size in dict.fromkeys(sizes):
            for method in methods:
                try:
                    cells[size, method] = mover.plan(size, method)
                except NotApplicable as error:
                    refusal = error
        if refusal and not cells:
            raise refusal
        subjects.append(Subject(name, model, cells, outputs[name], bool(model.card.classes) and not knn))
    results = Sweep(subjects, config, hardware, mask_logits).run(catalogue.val, catalogue.train)
    results = replace(results, notes=list(dict.fromkeys(notes)) + _chance_warning(results, catalogue))
    return replace(results, recommendation=recommend(results))


def _check_sizes(models: list[ViT], sizes: list[Size], methods: Sequence[str]) -> None:
    if not methods or set(methods) - {"patch", "rescale"}:
        for model in models:
            for size in sizes:
                model.grid_at(size)


def _calibration(dataset: str | None, catalogue: Catalogue, config: DataConfig) -> Split | None:
    """The images that the user names, else the training split. Never the images being scored."""
    if dataset is None:
        return catalogue.train if catalogue.train and len(catalogue.train) >= 8 else None
    images, scored = calibration_images(dataset, config.root), catalogue.val
    if images and scored and images.on_disk and scored.on_disk:
        own = {images.path(index) for index in range(len(images))}
        if any(scored.path(index) in own for index in range(len(scored))):
            raise UserError(f"{dataset} holds images that are being scored. Calibrate on others, or leave it out.")
    return images


def _chance_warning(results: Results, catalogue: Catalogue) -> list[str]:
    native = results.native
    if not catalogue.indexed or native.scored_by != "head" or (native.top1 or 0) > 100 / len(catalogue.classes) + 5:
        return []
    return [
        "Warning: the native score is near chance. The label file's numbers are taken as the model's output indices, "
        "from 0. ImageNet's development kit numbers its classes differently."
    ]
