"""The sweep that `eval` runs and that closes a run, with its notes and advice."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vitpe.data.catalogue import require_labels
from vitpe.data.class_map import head_outputs
from vitpe.data.config import DataConfig
from vitpe.data.split import Catalogue, Split
from vitpe.hardware import Hardware
from vitpe.model.vit import ViT
from vitpe.sizes import Size
from vitpe.transfer.advice import recommend
from vitpe.transfer.methods import NotApplicable
from vitpe.transfer.results import Results
from vitpe.transfer.scores import NEIGHBOURS
from vitpe.transfer.sweep import Subject, Sweep
from vitpe.workflows.moves import Mover

HALF_TO_TWICE = (0.5, 0.75, 1.0, 1.5, 2.0)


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


def _chance_warning(results: Results, catalogue: Catalogue) -> list[str]:
    native = results.native
    if not catalogue.indexed or native.scored_by != "head" or (native.top1 or 0) > 100 / len(catalogue.classes) + 5:
        return []
    return [
        "Warning: the native score is near chance. The label file's numbers are taken as the model's output indices, "
        "from 0. ImageNet's development kit numbers its classes differently."
    ]
