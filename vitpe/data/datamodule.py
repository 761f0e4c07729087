"""The Lightning datamodule for any data that `data.dataset` takes."""

import logging
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch import Tensor

from vitpe.data.balance import loss_weights
from vitpe.data.class_map import head_outputs, name_head
from vitpe.data.config import DATASET_KEYS, AugmentConfig, DataConfig
from vitpe.data.depth import require_decodable, require_unclipped, value_warnings, with_value_range
from vitpe.data.holdout import choose_splits, infer_record, record_of
from vitpe.data.leakage import Leak, copies_of_training, groups_in_training, learned_by, selected_by, without_leaks
from vitpe.data.loading.cache import cached
from vitpe.data.loading.loaders import EvalLoader, Placement, TrainLoader
from vitpe.data.loading.memory import keep_in_memory, preload_bytes
from vitpe.data.loading.train_batches import TrainBatches
from vitpe.data.loading.views import EvalTransform
from vitpe.data.readers.dataset import (
    fetch,
    read_test_split,
    read_training_dataset,
    with_full_paths,
)
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, SizeLike, parse_size
from vitpe.utils import distributed
from vitpe.utils.image_record import ImageRecord
from vitpe.utils.settings import Settings, build_config, to_jsonable

logger = logging.getLogger(__name__)


class ImageDataModule(LightningDataModule):
    """Serves `(images, labels)` to any LightningModule, with normalised NCHW images, on one rank or several.

    In a Trainer with a vitpe model, it follows that model's size, preprocessing and classes. See `follow`.

    Args:
        dataset: A folder, a table of files and labels, parquet files, tar shards, or a data set's name or Hub id.
        size: 224, "224x320" or (224, 320). By default the model's, or 224 if there is none to follow.
        batch_size: Images in a batch, on each device.
        augment: Keys of a config's `augment` section. Under mixup or cutmix, labels are `[N, classes]` shares.
        keys: Any other keys of a config's `data` section, such as `holdout`, `classes`, `workers` or `mean`.
    """

    default_size = 224
    # Whether following another model may change a holdout that has been drawn.
    _may_redraw = True

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        size: SizeLike | None = None,
        batch_size: int = DataConfig.batch_size,
        *,
        augment: Mapping[str, Any] | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        self.config = build_config(DataConfig, {"dataset": dataset, "batch_size": batch_size, **keys})
        self.augmentation = build_config(AugmentConfig, dict(augment or {}))
        if self.augmentation.patch_drop:
            raise UserError("A datamodule serves whole images. Give patch_drop to vitpe.Classifier.")
        self._stated_size = None if size is None else parse_size(size)
        self.size = self._stated_size or parse_size(self.default_size)
        self.preprocessing = self.config.preprocessing(Preprocessing())
        self._head: tuple[tuple[str, ...], list[int]] | None = None
        self._train_loader: TrainLoader | None = None
        self._resumed_at: dict[str, int] | None = None
        self._in_memory: dict[tuple[int, Preprocessing], Split] = {}
        self._said: set[str] = set()
        self._splits: DatasetSplits | None = None
        # Of the model that is followed: the images that it has met, and whether validation chose its weights.
        self._record = ImageRecord()
        self._selected = False
        self._trains = True
        # Where training is not at `size` alone.
        self._training_sizes: list[Size] = []
        self.class_weights_were_taken = False

    @property
    def batch_size(self) -> int:
        return self.config.batch_size

    @batch_size.setter
    def batch_size(self, count: int) -> None:
        self.config = replace(self.config, batch_size=count)

    @property
    def classes(self) -> list[str]:
        """The data's class names, sorted. A label is a place in these, unless a model's head orders them otherwise."""
        return list(self.splits.classes)

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of labels. If so, labels are `[N, classes]`, of 0 and 1."""
        return self.splits.multi_label

    @property
    def class_weights(self) -> Tensor | None:
        """With `balance="loss"`, what a loss takes as its `weight` or, for several labels, as its `pos_weight`."""
        self.class_weights_were_taken = True
        if self.config.balance != "loss":
            return None
        return torch.from_numpy(loss_weights(self.train_split, len(self._shared[0]))).float()

    def prepare_data(self) -> None:
        fetch(self.config)

    def setup(self, stage: str | None = None) -> None:
        """Lists the images, once. In a Trainer, it also follows the first vitpe model in the module."""
        modules = trainer.lightning_module.modules() if (trainer := self._running_trainer) else ()
        models = [each for each in modules if isinstance(getattr(each, "preprocessing", None), Preprocessing)]
        if models:
            self.follow(models[0], training=stage == "fit")
        _ = self.splits

    def follow(self, model: Any, training: bool = True) -> None:
        """Serve what a vitpe model expects. Call this yourself only if you take the loaders out by hand.

        What you told the datamodule wins. A model that is `training` records the size, the preprocessing, the class
        names and the images, so that its checkpoints and exports are true.
        """
        self.keep_holdout_of(model)
        self._trains = training
        self._selected = model.provenance.selected and not training
        self.size = self._stated_size or model.size
        model.grid_at(self.size)
        self.preprocessing = self.config.preprocessing(model.preprocessing)
        if self.preprocessing.channels != model.preprocessing.channels:
            raise UserError(
                f"The datamodule serves {self.preprocessing.channels} channels, and the model takes "
                f"{model.preprocessing.channels}. Give create_model in_chans={self.preprocessing.channels}."
            )
        require_unclipped(self.splits, self.config, model)
        if self.preprocessing != model.preprocessing:
            taken = " The model now records the former." * training
            warnings.warn(
                f"The datamodule serves {self.preprocessing}. The model expects {model.preprocessing}.{taken}",
                stacklevel=2,
            )
        if training and self.splits.train:
            if model.classes and (names := name_head(self.splits, model.spec)):
                model.classes = names
            self.preprocessing = with_value_range(self.splits.train, self.preprocessing)
            model.spec = replace(
                model.spec, size=self.size, preprocessing=self.preprocessing, multi_label=self.multi_label
            )
            # First, since decoding the images also gives the hashes for the record.
            self._decoded_training_split(self._training_sizes or [self.size])
            images = record_of(self.splits, self.config.seed, self._record)
            model.provenance = replace(
                model.provenance,
                data=to_jsonable(asdict(self.config)),
                images=images,
                selected=False,
                knows_preprocessing=True,
            )
        self._head = None
        if model.classes:
            outputs, assumptions = head_outputs(self.splits, model.spec)
            self._head = (model.classes, outputs)
            self._say(*assumptions)

    def train_dataloader(self) -> TrainLoader:
        # The seed of seed_everything, which every rank shares.
        seed = int(os.environ.get("PL_GLOBAL_SEED", self.config.seed))
        self._train_loader = TrainLoader(self._train_batches([self.size]), self.size, seed, *self._shared)
        self._train_loader.repeats = bool(getattr(self._running_trainer, "overfit_batches", 0))
        if self._resumed_at is not None:
            self._train_loader.load_state_dict(self._resumed_at)
            self._resumed_at = None
        return self._train_loader

    def val_dataloader(self) -> Any:
        return self._val_loader(self.size)

    def test_dataloader(self) -> EvalLoader:
        """The data's test split. If it has none, the validation split."""
        leaks = [selected_by("the model", self._record)] if self._selected else []
        return self._loader_in_order(self._scorable(self._test_split, *leaks)[0])

    def predict_dataloader(self) -> EvalLoader:
        return self._loader_in_order(self._test_split)

    def teardown(self, stage: str) -> None:
        if self._train_loader is not None:
            self._train_loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def state_dict(self) -> dict[str, int]:
        """The place in the epoch. Lightning forgets a loader's own state if a module asks for the run's length."""
        return {} if self._train_loader is None else self._train_loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        fitting = (trainer := self._running_trainer) is None or trainer.state.fn == "fit"
        self._resumed_at = state_dict if fitting else None

    def settings(self) -> Settings:
        """The `data` settings under which a command or a function sees the same splits."""
        # Images without labels have no splits to train on, but will do for adapting and for agreement.
        with suppress(UserError):
            _ = self.splits
        usual = asdict(DataConfig())
        # A seed of 0 is said too, or the model's own would take its place.
        return {
            key: value
            for key, value in asdict(self.config).items()
            if value != usual[key] or key in (*DATASET_KEYS, "seed")
        }

    @property
    def splits(self) -> DatasetSplits:
        return self._splits or self._choose()

    def keep_holdout_of(self, model: Any) -> None:
        """Hold out the images that a trained model's run did, under whatever names. `follow` does this too."""
        self._record = model.provenance.images
        if model.provenance.data is None:
            return
        if not self._record:
            inferred = infer_record(self._stored, self.config, model.provenance.data, model.classes)
            self._record = inferred.having_learned(self._record.other, self._record.learned_pixels)
        if self._splits is None or (self._splits.holdout and self._may_redraw):
            self._choose()

    @cached_property
    def _stored(self) -> DatasetSplits:
        self._stated_holdout = self.config.holdout
        return read_training_dataset(self.config)

    def _choose(self) -> DatasetSplits:
        stored, before = self._stored, self._splits
        config = replace(with_full_paths(self.config), holdout=self._stated_holdout)
        splits = choose_splits(stored, config, need_both=True, record=self._record)
        assert splits.train is not None and splits.val is not None
        # Recorded with the model, so that nothing later scores it on the images that it was trained on.
        self.config = replace(config, holdout=splits.holdout.share if splits.holdout else 0.0)
        if before and before.train and np.array_equal(before.train.content_hashes, splits.train.content_hashes):
            return before
        self._splits = splits
        self._in_memory = {}
        self._say(*self._splits.notes)
        return self._splits

    @property
    def train_split(self) -> Split:
        assert self.splits.train is not None
        return self._as_served(self.splits.train)

    @property
    def val_split(self) -> Split:
        assert self.splits.val is not None
        return self._as_served(self.splits.val)

    def scorable_splits(self) -> DatasetSplits:
        """Return the splits, without the validation images that are trained on or that the model has learned from."""
        assert self.splits.val is not None
        val, lines = self._scorable(self.splits.val)
        return replace(self.splits, val=val, notes=(*self.splits.notes, *lines))

    def _scorable(self, split: Split, *more_leaks: Leak) -> tuple[Split, list[str]]:
        leaks = [copies_of_training(self.splits)] if self._trains else []
        leaks += [learned_by("the model", self._record), *more_leaks]
        leaks += groups_in_training(self.splits, [self._record], self._trains)
        split, lines = without_leaks(split, leaks)
        self._say(*lines)
        return split, lines

    @cached_property
    def _test_split(self) -> Split:
        assert self.splits.val is not None
        test = read_test_split(self.config, self.splits.classes)
        if test is None or test.name == self.splits.val.name:
            self._say(f"The data has no further split, so testing uses '{self.splits.val.name}', as validation does.")
        return test or self.splits.val

    @property
    def _running_trainer(self) -> Trainer | None:
        return None if self.trainer is None or self.trainer.state.stopped else self.trainer

    def _placement(self) -> Placement:
        if trainer := self._running_trainer:
            return Placement(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)
        return Placement(*distributed.torch_rank_and_world_size(), torch.device("cpu"))

    @property
    def _shared(self) -> tuple[Any, ...]:
        return self._head[0] if self._head else self.splits.classes, self.config, self._placement

    def _as_served(self, split: Split) -> Split:
        """With labels that index the model's outputs. Ten ImageNet classes keep their places among the 1000."""
        return split.relabelled(self._head[1], len(self._head[0])) if self._head else split

    def _decoded_training_split(self, sizes: list[Size]) -> Split:
        """Return the training split in memory or from the cache, where it has either, and else as it is stored."""
        assert self.splits.train is not None
        config, side, way = self.config, max(map(max, sizes)), self.preprocessing
        if (side, way) not in self._in_memory:
            require_decodable(self.splits.train, way)
            self._say(*value_warnings(self.splits.train, way.decoding) if way.value_range else ())
            split = keep_in_memory(self.splits.train, preload_bytes(config.memory_gb), 2 * side, way, config.workers)
            if config.cache is not None:
                folder, side_kept = Path(config.cache).expanduser(), config.cache_side or round(1.25 * side)
                split = distributed.rank_zero_first(lambda: cached(split, folder, side_kept, way, config.workers))
            self.splits.train.require_enough_readable(len(self.splits.train) - len(split), config.max_unreadable)
            self._in_memory = {(side, way): split}
        return self._in_memory[side, way]

    def _train_batches(self, sizes: list[Size]) -> TrainBatches:
        served = self._as_served(self._decoded_training_split(sizes))
        augmentation = self.augmentation.with_default_flip(self.splits.allows_flip)
        return TrainBatches(served, augmentation, self.preprocessing, len(self._shared[0]), sizes)

    def _loader_in_order(self, split: Split) -> EvalLoader:
        served = self._as_served(split)
        return EvalLoader(served, np.arange(len(served)), EvalTransform(self.size, self.preprocessing), *self._shared)

    def _validated_split(self) -> Split:
        assert self.splits.val is not None
        return self._scorable(self.splits.val)[0]

    def _val_loader(self, size: Size, limit: int | None = None) -> EvalLoader:
        val = self._validated_split()
        # Shuffled, so that the first batches are a fair sample of the classes.
        order = np.random.default_rng(0).permutation(len(val))[:limit]
        return EvalLoader(self._as_served(val), order, EvalTransform(size, self.preprocessing), *self._shared)

    def _say(self, *lines: str) -> None:
        for line in lines if self._placement().rank == 0 else ():
            if line not in self._said:
                self._said.add(line)
                logger.info(line)
