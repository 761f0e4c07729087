"""What training, fine-tuning and resuming share: the data, the run folder, the fit and the closing sweep."""

import math
import shlex
from dataclasses import asdict, replace
from pathlib import Path

from vitpe.checkpoints.native import BEST, LAST
from vitpe.console import note
from vitpe.data.batches import View
from vitpe.data.catalogue import DEFAULT_HOLDOUT, choose_splits, locate, read_catalogue, require_labels
from vitpe.data.class_map import head_outputs
from vitpe.data.module import ImageData
from vitpe.data.split import Catalogue
from vitpe.errors import UserError
from vitpe.hardware import choose_hardware
from vitpe.model.vit import ViT
from vitpe.report import files as report_files
from vitpe.sizes import Size, format_size, parse_size, scaled_sizes
from vitpe.training import metrics_file
from vitpe.training.module import Classifier
from vitpe.training.trainer import check_logger, create_trainer
from vitpe.transfer.results import Results, Row
from vitpe.workflows.config import RunConfig
from vitpe.workflows.evaluate import HALF_TO_TWICE, score
from vitpe.workflows.folders import free_folder
from vitpe.workflows.settings import plain

CONFIG = "config.yaml"
FILES = (CONFIG, LAST, BEST, metrics_file.FILE, *report_files.FILES)
# A fine-tune is short, and scoring at twice its size could take longer than it does.
_AROUND_A_FINE_TUNE = (0.75, 1.0, 1.25)
_EPOCHS, _FINE_TUNE_IMAGES = 10, 2_000


class Run:
    """Making one checks what can be checked at once. Nothing is written until `fit`."""

    def __init__(self, config: RunConfig, default_out: str = "", resuming: Path | None = None) -> None:
        self.config = replace(config, data=replace(config.data, dataset=locate(config.data.dataset)))
        self.out = resuming or free_folder(config.out, default_out, FILES)
        self.resuming = resuming is not None
        self.hardware = choose_hardware(config.trainer.device, config.trainer.precision)
        check_logger(config.trainer)

    def sweep_sizes(self, model: ViT) -> list[Size]:
        factors = _AROUND_A_FINE_TUNE if self.config.source else HALF_TO_TWICE
        sizes = [parse_size(size) for size in self.config.sweep.sizes or ()]
        for size in sizes:
            model.grid_at(size)
        return list(dict.fromkeys([*(sizes or scaled_sizes(model.card.size, model.patch, factors)), model.card.size]))

    def read_data(self) -> Catalogue:
        catalogue = read_catalogue(self.config.data)
        for split in filter(None, (catalogue.train, catalogue.val)):
            if (
                split is catalogue.val
                and catalogue.train
                and split.name.lower().startswith("test")
                and not split.labelled
            ):
                # Competitions publish their test images without labels.
                notes = (*catalogue.notes, f"'{split.name}' has no labels, so it is not used.")
                catalogue = replace(catalogue, val=None, notes=notes)
            elif split is catalogue.train or not self.config.data.holdout:
                require_labels(split)
        if len(catalogue.classes) < 2:
            raise UserError(f"{self.config.data.dataset} has one class, {catalogue.classes[0]}. Training needs two.")
        if not self.config.data.holdout and not (catalogue.train and catalogue.val):
            # Stored with the run, so that no later command scores it on the images that it was trained on.
            self.config = replace(self.config, data=replace(self.config.data, holdout=DEFAULT_HOLDOUT))
        catalogue = choose_splits(catalogue, self.config.data, need_both=True)
        for line in catalogue.notes:
            note(line)
        return catalogue

    def score(self, name: str, model: ViT, catalogue: Catalogue, sizes: list[Size], methods: list[str]) -> Results:
        return score({name: model}, catalogue, self.config.data, self.hardware, sizes, methods, catalogue.train)

    def fit(self, model: ViT, catalogue: Catalogue, before: Row | None = None) -> Results:
        config, card = self._resolved(model, catalogue), model.card
        labelled = catalogue.relabelled(card.classes, head_outputs(catalogue, card.classes, card.descriptions)[0])
        assert labelled.train is not None and labelled.val is not None
        data = ImageData(
            labelled.train,
            labelled.val,
            view=View(card.size, card.preprocessing),
            config=config.data,
            augmentation=config.augment,
            seed=config.seed,
            device=self.hardware.device,
        )
        trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        note(
            f"Training {trainable:,} parameters at size {format_size(card.size)} on {self.hardware}: "
            f"{len(data.train):,} images of {len(catalogue.classes)} classes, validated on {len(data.val):,} "
            f"of '{data.val.name}'. Writing to {self.out}."
        )
        if not self.resuming:
            self.out.mkdir(parents=True, exist_ok=True)
            (self.out / CONFIG).write_text(config.to_yaml(), encoding="utf-8")
        module = Classifier(model, config.optim, config.to_settings())
        checkpoint = self.out / LAST if (self.out / LAST).exists() else None
        try:
            trainer = create_trainer(config.trainer, self.hardware, self.out)
            trainer.fit(module, data, ckpt_path=checkpoint, weights_only=True)
        except (KeyboardInterrupt, SystemExit):
            note(f"Stopped. To go on from the last finished epoch: vitpe train --resume {shlex.quote(str(self.out))}")
            raise KeyboardInterrupt from None

        methods = config.sweep.methods or [card.method, "crop"]
        results = self.score(str(self.out), module.scored_model, catalogue, self.sweep_sizes(model), methods)
        results.before = before
        report_files.write_results(results, self.out)
        return results

    def _resolved(self, model: ViT, catalogue: Catalogue) -> RunConfig:
        """The config with everything that was looked up written out, so that training from it repeats the run."""
        data = replace(self.config.data, **plain(asdict(model.card.preprocessing)))
        if data.classes is not None:
            data.classes = list(catalogue.classes)
        height, width = model.card.size
        size = height if height == width else format_size(model.card.size)
        trainer = replace(self.config.trainer, max_epochs=self._epochs(len(catalogue.train or ())))
        return replace(self.config, size=size, out=str(self.out), data=data, trainer=trainer)

    def _epochs(self, images: int) -> int:
        trainer = self.config.trainer
        if trainer.max_epochs is not None or trainer.max_steps > 0:
            return trainer.max_epochs or -1
        return min(math.ceil(_FINE_TUNE_IMAGES / images), _EPOCHS) if self.config.source else _EPOCHS
