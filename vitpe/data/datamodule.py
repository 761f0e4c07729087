"""The Lightning datamodule, for any data that `data.dataset` takes."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch import Tensor
from torch.utils.data import Dataset

from vitpe.data.cache import cache_on_disk, preload_bytes, preload_split
from vitpe.data.classes import head_names_for_training, match_classes_to_outputs
from vitpe.data.config import DATASET_KEYS, AugmentConfig, DataConfig, ResolutionConfig
from vitpe.data.eval_batches import EvalTransform
from vitpe.data.holdout import choose_splits, infer_record, record_images, restore_recorded_order
from vitpe.data.in_memory import hold_datasets, to_dataset_setting
from vitpe.data.keywords import DataKeywords
from vitpe.data.leakage import (
    Leak,
    TooFewImagesToScore,
    leak_from_duplicates,
    leak_from_learning,
    leak_from_selection,
    leaks_from_groups,
    without_leaks,
)
from vitpe.data.loader import EvalLoader, LoaderContext, Placement, TrainLoader
from vitpe.data.readers.dataset import fetch_dataset, read_test_split, read_training_dataset, with_absolute_paths
from vitpe.data.sampler import BatchSchedule, SizeSchedule, balanced_loss_weights, balanced_probabilities
from vitpe.data.split import DatasetSplits, Split
from vitpe.data.train_batches import TrainBatches
from vitpe.data.user_transform import UserTransform
from vitpe.data.value_range import require_decodable, require_unclipped, value_warnings, with_value_range
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, SizeLike, parse_size
from vitpe.utils import distributed
from vitpe.utils.image_record import ImageRecord
from vitpe.utils.settings import Settings, build_config, to_jsonable

logger = logging.getLogger(__name__)

# The side of a decoded training image, as a multiple of the longest training side: in memory, and in `data.cache`.
_MEMORY_SIDE_FACTOR = 2
_CACHE_SIDE_FACTOR = 1.25


class ImageDataModule(LightningDataModule):
    """Serves `(images, labels)` to any LightningModule, with normalised NCHW images, on one rank or several.

    In a Trainer with a vitpe model, it follows that model's size, preprocessing and classes. See `follow`.

    Args:
        dataset: A folder, a label file, parquet files, tar shards, or a dataset's name or Hub id. Or a map-style
            `Dataset` of `(PIL image or uint8 tensor, label)`, or a mapping of `train`, `val` and `test` to those.
        size: 224, "224x320" or (224, 320). By default the model's, or 224 if there is none to follow.
        batch_size: Images in a batch, on each device.
        augment: Keys of a config's `augment` section. Under mixup or cutmix, labels are `[N, classes]` shares.
        transform: Your own transform for training, in place of `augment`. It gets a whole PIL image, and returns one
            of `size`: as a PIL image or a uint8 tensor, which is then normalised, or as floats from its own
            `Normalize`, whose mean and std the model then records.
        keys: Any other keys of a config's `data` section, such as `holdout`, `classes`, `workers` or `mean`.
    """

    default_size = 224

    def __init__(
        self,
        # LightningCLI tries these in order, and would take any value for a path.
        dataset: str | Dataset | Mapping[str, Dataset] | os.PathLike[str],
        size: SizeLike | None = None,
        batch_size: int = DataConfig.batch_size,
        *,
        augment: Mapping[str, Any] | None = None,
        transform: Callable | None = None,
        **keys: Unpack[DataKeywords],
    ) -> None:
        super().__init__()
        settings = {"dataset": to_dataset_setting(dataset), "batch_size": batch_size, **keys}
        self.config = build_config(DataConfig, settings)
        self._dataset_holder = hold_datasets(self.config.dataset)
        self.augment_config = build_config(AugmentConfig, dict(augment or {}))
        if self.augment_config.patch_drop:
            raise UserError("A datamodule serves whole images. Give patch_drop to vitpe.Classifier.")
        self._requested_size = None if size is None else parse_size(size)
        self.size = self._requested_size or parse_size(self.default_size)
        self._transform = None if transform is None else UserTransform(transform)
        if transform is not None and augment:
            raise UserError("transform takes the place of augment. Pass only one of them.")
        if transform is not None and self.config.cache is not None:
            raise UserError("A transform gets each image whole, and cache stores them squashed. Pass only one of them.")
        self.preprocessing = self._choose_preprocessing(Preprocessing(), training=True)
        self.class_weights_were_read = False
        self._splits: DatasetSplits | None = None
        self._decoded_splits: dict[tuple[int, Preprocessing], Split] = {}
        self._logged_messages: set[str] = set()

        # What `follow` learns of the model.
        self._record = ImageRecord()
        self._holdout_record: ImageRecord | None = None
        self._model_is_training = True
        self._model_was_selected = False
        self._head_classes: tuple[str, ...] = ()
        self._head_indices: list[int] = []

        self._train_loader: TrainLoader | None = None
        self._train_loader_state: dict[str, int] | None = None
        # What `plan_training` and `restore_splits` set.
        self._train_sizes: list[Size] = []
        self._planned_schedule: BatchSchedule | None = None
        self._planned_val_loaders: list[EvalLoader] = []
        self._is_resumed_run = False

    @property
    def batch_size(self) -> int:
        return self.config.batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self.config = replace(self.config, batch_size=batch_size)

    @property
    def classes(self) -> list[str]:
        """The data's class names, sorted. Labels index these, unless a model's head orders them otherwise."""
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
        self.class_weights_were_read = True
        if self.config.balance != "loss":
            return None
        return torch.from_numpy(balanced_loss_weights(self.train_split, len(self._label_names))).float()

    @property
    def splits(self) -> DatasetSplits:
        """The training and validation images, after the holdout and the limits. They are listed on first use."""
        return self._ensure_splits()

    @property
    def train_split(self) -> Split:
        """The training images, with the labels that the loaders serve."""
        assert self.splits.train is not None
        return self._with_head_labels(self.splits.train)

    @property
    def val_split(self) -> Split:
        """The validation images, with the labels that the loaders serve."""
        assert self.splits.val is not None
        return self._with_head_labels(self.splits.val)

    # Lightning's hooks

    def prepare_data(self) -> None:
        """Download a named dataset."""
        fetch_dataset(self.config)

    def setup(self, stage: str | None = None) -> None:
        """List the images, once. In a Trainer, also follow the first vitpe model in the module."""
        if self._running_trainer is not None and not self._is_planned:
            for module in self._running_trainer.lightning_module.modules():
                if isinstance(getattr(module, "preprocessing", None), Preprocessing):
                    self.follow(module, training=stage == "fit")
                    break
        self._ensure_splits()

    def train_dataloader(self) -> TrainLoader:
        """Return the loader of augmented training batches."""
        trainer = self._running_trainer
        if self._is_planned:
            # Lightning asks again for each epoch of a planned run, since epochs may differ in length.
            assert self._train_loader is not None
            self._train_loader.seek(trainer.global_step if trainer else 0)
            return self._train_loader

        self._train_loader = TrainLoader(
            self._train_batches(),
            self.size,
            self._loader_context(),
            # The seed of seed_everything, which every rank shares.
            seed=int(os.environ.get("PL_GLOBAL_SEED", self.config.seed)),
            repeat_first_epoch=bool(getattr(trainer, "overfit_batches", 0)),
        )
        if self._train_loader_state is not None:
            self._train_loader.load_state_dict(self._train_loader_state)
            self._train_loader_state = None
        return self._train_loader

    def val_dataloader(self) -> Any:
        """Return the validation loader, or for a planned run, one for each validation size."""
        return self._planned_val_loaders or self._val_loader(self.size)

    def test_dataloader(self) -> EvalLoader:
        """Return a loader of the data's test split or, if it has none, of the validation split."""
        leaks = [leak_from_selection("the model", self._record)] if self._model_was_selected else []
        split, _ = self._without_leaks(self._test_split, *leaks)
        return self._sequential_loader(split)

    def predict_dataloader(self) -> EvalLoader:
        """Return a loader of the same split, with no image left out."""
        return self._sequential_loader(self._test_split)

    def teardown(self, stage: str) -> None:
        if self._train_loader is not None:
            self._train_loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def state_dict(self) -> dict[str, int]:
        """Return the position in the epoch. Lightning drops a loader's own state if asked for the run's length."""
        # A planned run's position follows from its step.
        if self._train_loader is None or self._is_planned:
            return {}
        return self._train_loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        trainer = self._running_trainer
        is_fitting = trainer is None or trainer.state.fn == "fit"
        self._train_loader_state = state_dict if is_fitting else None

    # Following a model

    def follow(self, model: Any, training: bool = True, *, preload: bool = True) -> None:
        """Serve what a vitpe model expects. Call this yourself only if you take the loaders out by hand.

        What you told the datamodule wins. A model that is `training` records the size, the preprocessing, the class
        names and the images, so that its checkpoints and exports are true. `preload` also decodes its training images
        into memory now, if they fit.
        """
        self.keep_holdout_of(model)
        self._model_is_training = training
        self._model_was_selected = model.provenance.selected and not training
        self.size = self._requested_size or model.size
        model.grid_at(self.size)
        self.preprocessing = self._choose_preprocessing(model.preprocessing, training)
        self._check_preprocessing(model, training)
        if training and self.splits.train:
            self._record_in_model(model, self.splits.train, preload)

        self._head_classes = model.classes
        if model.classes:
            self._head_indices, assumptions = match_classes_to_outputs(self.splits, model.spec)
            self._log_once(*assumptions)

    def keep_holdout_of(self, model: Any) -> None:
        """Hold out the images that a trained model's run did, under whatever names. `follow` does this too."""
        provenance = model.provenance
        # A record is frozen and is replaced when it changes, so the same object means that this has been done.
        if provenance.images is self._holdout_record:
            return
        self._holdout_record = provenance.images
        self._record = provenance.images
        if provenance.data is None:
            return
        if not self._record:
            inferred = infer_record(self._stored_splits, self.config, provenance.data, model.classes)
            self._record = inferred.with_learned(self._record.other, self._record.learned_pixels)
        if self._splits is None or self._splits.holdout:
            self._choose_splits()

    def _choose_preprocessing(self, inherited: Preprocessing, training: bool) -> Preprocessing:
        """Apply the keys that are set and, for a model that trains, the normalisation of any transform."""
        preprocessing = self.config.preprocessing(inherited)
        if self._transform is None or not training:
            return preprocessing
        transformed = self._transform.preprocessing(preprocessing)
        for key in ("mean", "std"):
            if getattr(self.config, key) is not None and getattr(transformed, key) != getattr(preprocessing, key):
                raise UserError(f"{key} differs from that of the transform's Normalize. Leave one of them out.")
        return transformed

    def _check_preprocessing(self, model: Any, training: bool) -> None:
        if self.preprocessing.channels != model.preprocessing.channels:
            raise UserError(
                f"The datamodule serves {self.preprocessing.channels} channels, and the model takes "
                f"{model.preprocessing.channels}. Give create_model in_chans={self.preprocessing.channels}."
            )
        require_unclipped(self.splits, self.config, model)
        if self.preprocessing != model.preprocessing:
            message = f"The datamodule serves {self.preprocessing}. The model expects {model.preprocessing}."
            if training:
                message += " The model now records the former."
            warnings.warn(message, stacklevel=3)

    def _record_in_model(self, model: Any, train: Split, preload: bool) -> None:
        """Write the classes, the preprocessing and the record of images into a model that is about to train."""
        class_names = head_names_for_training(self.splits, model.spec) if model.classes else None
        if class_names:
            model.classes = class_names
        self.preprocessing = with_value_range(train, self.preprocessing)
        model.spec = replace(model.spec, size=self.size, preprocessing=self.preprocessing, multi_label=self.multi_label)
        if preload:
            # First, since decoding the images also gives the pixel hashes for the record.
            self._decoded_train_split()
        else:
            self._check_train_images(train)
        model.provenance = replace(
            model.provenance,
            data=to_jsonable(asdict(self.config)),
            images=record_images(self.splits, self.config.seed, self._record),
            selected=False,
            knows_preprocessing=True,
        )

    # Planned runs

    def plan_training(
        self,
        model: Any,
        resolution: ResolutionConfig,
        *,
        seed: int,
        max_epochs: int | None,
        max_steps: int | None,
        accumulate_grad_batches: int = 1,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
    ) -> TrainLoader:
        """Follow a model, and lay out every step of its run, so that each batch is a function of its step.

        Each batch is then cut from the original images at its step's size, and a run resumes exactly.

        Args:
            model: The model to train.
            resolution: The sizes to train and validate at.
            seed: Seeds the order of the images and their augmentation.
            max_epochs: As in Lightning's Trainer, like the arguments after it. None is no limit.

        Returns:
            The train loader, whose `schedule` has the run's length.
        """
        size_schedule = SizeSchedule.from_config(resolution, model.size, model.patch)
        self._train_sizes = list(size_schedule.sizes)
        self.follow(model)
        batches = self._train_batches()

        batch_sizes = []
        for size in size_schedule.sizes:
            scale = math.prod(self.size) / math.prod(size) if resolution.batch_follows else 1
            batch_sizes.append(max(round(self.batch_size * scale), 1))
        epoch_limit = limit_train_batches
        if isinstance(epoch_limit, int):
            epoch_limit = math.ceil(epoch_limit / accumulate_grad_batches)
        schedule = BatchSchedule(
            len(batches.split),
            size_schedule,
            batch_sizes,
            seed,
            max_epochs=max_epochs,
            max_steps=max_steps,
            batches_per_step=distributed.world_size() * accumulate_grad_batches,
            epoch_limit=epoch_limit,
            probabilities=balanced_probabilities(batches.split) if self.config.balance == "sample" else None,
        )
        self._planned_schedule = schedule
        self._train_loader = TrainLoader(batches, self.size, self._loader_context(), schedule=schedule)

        if isinstance(limit_val_batches, float):
            limit_val_batches = math.ceil(limit_val_batches * math.ceil(len(self.splits.val or ()) / self.batch_size))
        max_val_images = limit_val_batches * self.batch_size if limit_val_batches else None
        val_sizes = resolution.validation_sizes(self.size)
        self._planned_val_loaders = [self._val_loader(size, max_val_images) for size in val_sizes]
        return self._train_loader

    def restore_splits(self, record: ImageRecord) -> None:
        """Serve the images of a run that resumes, in the order that they had. Raises if any has changed."""
        self._is_resumed_run = True
        if not record:
            return
        assert self.splits.train is not None and self.splits.val is not None
        train = restore_recorded_order(self.splits.train, record.trained)
        val = restore_recorded_order(self.splits.val, record.scored)
        self._splits = replace(self.splits, train=train, val=val)

    @property
    def _is_planned(self) -> bool:
        return self._planned_schedule is not None

    # Splits

    def settings(self) -> Settings:
        """Return the `data` settings under which a command or a function sees the same splits."""
        # Images without labels have no splits to train on, but will do for adapting and for agreement.
        with suppress(UserError):
            self._ensure_splits()
        defaults = asdict(DataConfig())
        # A seed of 0 is stated too, or the model's own would take its place.
        always_stated = (*DATASET_KEYS, "seed")
        settings = asdict(self.config)
        return {key: value for key, value in settings.items() if value != defaults[key] or key in always_stated}

    def scorable_splits(self) -> DatasetSplits:
        """Return the splits, without the validation images that are trained on or that the model has learned from."""
        assert self.splits.val is not None
        val, messages = self._without_leaks(self.splits.val)
        return replace(self.splits, val=val, notes=(*self.splits.notes, *messages))

    @cached_property
    def _stored_splits(self) -> DatasetSplits:
        """The splits as the dataset stores them."""
        self._requested_holdout = self.config.holdout
        return read_training_dataset(self.config)

    @cached_property
    def _test_split(self) -> Split:
        val = self.splits.val
        assert val is not None
        test = read_test_split(self.config, self.splits.classes)
        if test is None or test.name == val.name:
            self._log_once(f"The data has no further split, so testing uses '{val.name}', as validation does.")
        return test or val

    def _ensure_splits(self) -> DatasetSplits:
        """List the images and choose the splits, unless that has been done."""
        return self._splits or self._choose_splits()

    def _choose_splits(self) -> DatasetSplits:
        stored = self._stored_splits
        config = replace(with_absolute_paths(self.config), holdout=self._requested_holdout)
        splits = choose_splits(stored, config, need_both=True, record=self._record)
        assert splits.train is not None and splits.val is not None
        # Recorded with the model, so that nothing later scores it on the images that it was trained on.
        self.config = replace(config, holdout=splits.holdout.fraction if splits.holdout else 0.0)

        # If the images are the same, those that have been decoded already are kept.
        previous = self._splits
        if previous and previous.train and np.array_equal(previous.train.content_hashes, splits.train.content_hashes):
            return previous
        self._splits = splits
        self._decoded_splits = {}
        self._log_once(*splits.notes)
        return splits

    def _without_leaks(self, split: Split, *more_leaks: Leak) -> tuple[Split, list[str]]:
        """Leave out the images on which a score would be too high. Also return the messages that say so."""
        leaks = [leak_from_duplicates(self.splits)] if self._model_is_training else []
        leaks += [leak_from_learning("the model", self._record), *more_leaks]
        leaks += leaks_from_groups(self.splits, [self._record], self._model_is_training)
        split, messages = without_leaks(split, leaks)
        self._log_once(*messages)
        return split, messages

    def _with_head_labels(self, split: Split) -> Split:
        """Relabel a split with the model's output indices. Ten ImageNet classes keep theirs among the 1000."""
        if not self._head_classes:
            return split
        return split.relabel(self._head_indices, len(self._head_classes))

    def _decoded_train_split(self) -> Split:
        """Return the training split in memory or from the cache, where it has either, and else as it is stored."""
        train = self.splits.train
        assert train is not None
        config = self.config
        preprocessing = self.preprocessing
        side = max(map(max, self._train_sizes or [self.size]))
        if (side, preprocessing) in self._decoded_splits:
            return self._decoded_splits[side, preprocessing]

        self._check_train_images(train)
        max_bytes = preload_bytes(config.memory_gb)
        # A user's transform may count in pixels, so its images are not shrunk.
        short_side = _MEMORY_SIDE_FACTOR * side if self._transform is None else None
        split = preload_split(train, max_bytes, short_side, preprocessing, config.workers)
        if config.cache is not None:
            folder = Path(config.cache).expanduser()
            cache_side = config.cache_side or round(_CACHE_SIDE_FACTOR * side)
            split = distributed.rank_zero_first(
                lambda: cache_on_disk(split, folder, cache_side, preprocessing, config.workers)
            )
        train.require_enough_readable(len(train) - len(split), config.max_unreadable)
        self._decoded_splits = {(side, preprocessing): split}
        return split

    def _check_train_images(self, train: Split) -> None:
        require_decodable(train, self.preprocessing)
        if self.preprocessing.value_range:
            self._log_once(*value_warnings(train, self.preprocessing.decoding), level=logging.WARNING)

    # Loaders

    @property
    def _label_names(self) -> tuple[str, ...]:
        return self._head_classes or self.splits.classes

    @property
    def _running_trainer(self) -> Trainer | None:
        if self.trainer is None or self.trainer.state.stopped:
            return None
        return self.trainer

    def _placement(self) -> Placement:
        trainer = self._running_trainer
        if trainer is None:
            return Placement(*distributed.torch_rank_and_world_size(), torch.device("cpu"))
        return Placement(trainer.global_rank, trainer.world_size, trainer.strategy.root_device)

    def _loader_context(self) -> LoaderContext:
        return LoaderContext(self._label_names, self.config, self._placement)

    def _train_batches(self) -> TrainBatches:
        split = self._with_head_labels(self._decoded_train_split())
        augment = self.augment_config.with_default_flip(self.splits.allows_flip)
        preprocessing = self.preprocessing
        if self._transform is not None:
            preprocessing = self._transform.preprocessing(preprocessing)
        sizes = self._train_sizes or [self.size]
        batches = TrainBatches(split, augment, preprocessing, len(self._label_names), sizes, transform=self._transform)
        batches.check_transform(self.size)
        return batches

    def _val_loader(self, size: Size, max_images: int | None = None) -> EvalLoader:
        val = self.splits.val
        assert val is not None
        try:
            val, _ = self._without_leaks(val)
        except TooFewImagesToScore:
            # A resumed run of format 1 may have no true score. It validates as it began, and ends without one.
            if not (self._is_resumed_run and val):
                raise
        # Shuffled, so that the first batches are a fair sample of the classes.
        order = np.random.default_rng(0).permutation(len(val))[:max_images]
        transform = EvalTransform(size, self.preprocessing)
        return EvalLoader(self._with_head_labels(val), order, transform, self._loader_context())

    def _sequential_loader(self, split: Split) -> EvalLoader:
        transform = EvalTransform(self.size, self.preprocessing)
        return EvalLoader(self._with_head_labels(split), np.arange(len(split)), transform, self._loader_context())

    def _log_once(self, *messages: str, level: int = logging.INFO) -> None:
        if self._placement().rank != 0:
            return
        for message in messages:
            if message not in self._logged_messages:
                self._logged_messages.add(message)
                logger.log(level, message)
