"""The `data`, `augment` and `resolution` sections of a config."""

import math
from dataclasses import dataclass, fields, replace
from typing import Literal, Self

from vitpe.choices import SizeOrder
from vitpe.errors import UserError, require_range
from vitpe.preprocessing import CropMode, CropRounding, Interpolation, Orientation, Preprocessing, Transparency
from vitpe.sizes import Size, parse_size, patch_grid, scaled_sizes
from vitpe.utils.private_paths import DEFAULT_ROOT

# How labels, splits and groups are read from a label file.
LABEL_KEYS = (
    "label_file",
    "file_column",
    "label_column",
    "label_separator",
    "multi_label",
    "labels_as_written",
    "split_column",
    "val_fold",
    "group_column",
)
# What describes one dataset, and so is not inherited when the user names another.
DATASET_KEYS = ("dataset", "classes", "holdout", "limit_train", "limit_val", *LABEL_KEYS)
# Where the data is, which may change when a job resumes.
LOCATION_KEYS = ("dataset", "label_file")
CACHE_KEYS = ("cache", "cache_side")
PREPROCESSING_KEYS = (*(field.name for field in fields(Preprocessing)), "channels")
MAX_CHANNELS = 256


@dataclass
class PreprocessingConfig:
    """Changes to the preprocessing.

    Args:
        mean: Channel means, from 0 to 1. Unset, like the keys below: the source's own.
        std: Channel standard deviations.
        crop_pct: The central share of the image that is scored. 1.0 for a new model.
        crop_mode: center crops to the shape, squash stretches to it, border pads to it.
        interpolation: How images are resized.
        channels: 1 for grey, 3 for colour, or the bands of a TIFF. Unset: the source's, or 3.
        value_range: The values that are black and white in a file of more than 8 bits, such as [0, 4095] for 12.
        orientation: upright turns a photo as its EXIF tag says, and stored does not. upright for a new head.
        transparency: white shows white through clear pixels, and ignored drops the alpha channel. white for a new head.
        crop_rounding: A centre crop starts at the nearest pixel, as in timm, or rounded down, as in transformers.
    """

    mean: list[float] | None = None
    std: list[float] | None = None
    crop_pct: float | None = None
    crop_mode: CropMode | None = None
    interpolation: Interpolation | None = None
    channels: int | None = None
    value_range: list[float] | None = None
    orientation: Orientation | None = None
    transparency: Transparency | None = None
    crop_rounding: CropRounding | None = None

    def preprocessing(self, inherited: Preprocessing) -> Preprocessing:
        """Apply the keys that are set to a source's preprocessing."""
        changes = {key: getattr(self, key) for key in PREPROCESSING_KEYS if getattr(self, key) is not None}
        statistics = self.mean or self.std
        channels = changes.pop("channels", None) or len(statistics or inherited.mean)
        require_range("data.channels", channels, 1, MAX_CHANNELS)
        if statistics and len(statistics) != channels:
            raise UserError(f"data.channels is {channels}, so data.mean and data.std each need {channels} values.")
        return replace(inherited.with_channels(channels), **changes)


@dataclass
class DataConfig(PreprocessingConfig):
    """The data.

    Args:
        dataset: A folder, a label file, parquet files, tar shards, a Hugging Face id, or fashion_sample,
            cifar10, cifar100, imagenette or imagewoof.
        root: Where named datasets are looked for and downloaded to.
        classes: Keep only some classes: at most a count, or the path of a file with one class per line, or a list.
        holdout: Share of the training images to validate and tune on, in place of the test split.
        limit_train: Train on a class-balanced subset of this many images.
        limit_val: Score a class-balanced subset of this many images.
        seed: Seeds the subsets and the holdout, so that they stay the same across training seeds.
        batch_size: Images in a batch, on each device.
        workers: Processes that decode images. Unset: chosen from the cores and the device.
        memory_gb: Memory for decoded training images, in each process. The rest are decoded in every epoch.
            Unset: sized from the memory that the job may use. It also bounds the validation images that are kept, and
            adapt's targets, each of which gets 2 if it is unset.
        cache: A folder for a resized copy of a training split that streams, so that no epoch has to decode it.
        cache_side: The side of each image in that copy. Unset: 1.25 times the longest training side.
        label_file: The file that holds the labels, or none to take them from the folders' names. Unset: it is found.
        file_column: The column that names or holds the images, by its header or its place from 1. Unset: it is found.
        label_column: The column of labels, or a list of columns of 0 and 1, one for each class. Unset: it is found.
        label_separator: What stands between an image's labels within one cell, such as a space.
        multi_label: Whether an image may have any number of labels. Unset: if some cell or row holds several.
        labels_as_written: Take each label as a class, even NA, a|b, or Cat beside cat. Otherwise those stop the job.
        split_column: Follow the split that a label file states, in a column such as split or is_valid.
        val_fold: The value of a label file's fold column that marks the validation images.
        group_column: The column of patients, subjects or other groups, each of which stays on one side of a holdout,
            or none. Unset: the one that is headed so.
        balance: For unequal classes, draw each as often as any other (sample), or weigh the rare ones more (loss).
        max_unreadable: A job stops when more than this share of a split's images cannot be read.
    """

    dataset: str | None = None
    root: str = DEFAULT_ROOT
    classes: int | list[str] | str | None = None
    holdout: float = 0.0
    limit_train: int | None = None
    limit_val: int | None = None
    seed: int = 0
    batch_size: int = 128
    workers: int | None = None
    memory_gb: float | None = None
    cache: str | None = None
    cache_side: int | None = None
    label_file: str | None = None
    file_column: int | str | None = None
    label_column: int | list[int | str] | str | None = None
    label_separator: str | None = None
    multi_label: bool | None = None
    labels_as_written: bool = False
    split_column: bool = True
    val_fold: int | str | None = None
    group_column: int | str | None = None
    balance: Literal["none", "sample", "loss"] = "none"
    max_unreadable: float = 0.2

    def __post_init__(self) -> None:
        require_range("data.holdout", self.holdout, 0, 0.9)
        require_range("data.max_unreadable", self.max_unreadable, 0, 1)
        for key in ("limit_train", "limit_val", "batch_size"):
            require_range(f"data.{key}", getattr(self, key), 1)
        require_range("data.cache_side", self.cache_side, 1, 8192)
        for key in ("seed", "workers", "memory_gb"):
            require_range(f"data.{key}", getattr(self, key), 0)
        self.preprocessing(Preprocessing())


@dataclass
class AugmentConfig:
    """Augmentation of the training images. Every image gets its own random draws.

    Args:
        crop_scale: The least share of the area that a random resized crop keeps.
        crop_ratio: The most that a crop is stretched, either way.
        flip: Probability of a left-right flip. Unset: 0.5 for the named datasets and for copies of CIFAR-10 and
            ImageNet, and 0 for any other images, whose class a flip could change.
        policy: RandAugment, TrivialAugment or neither.
        magnitude: RandAugment's strength, from 0 to 30.
        operations: How many operations RandAugment applies to an image.
        blur: Probability of a slight blur at the run's largest size, so that its patches look like a larger size's.
        erase: Probability of erasing a rectangle.
        mixup: Mixup's alpha. 0 turns it off.
        cutmix: CutMix's alpha. 0 turns it off. With both on, an image gets one of the two.
        mix_prob: Probability that an image is mixed at all.
        patch_drop: The share of each image's patches that a training step leaves out, and so does not pay for.
    """

    crop_scale: float = 0.7
    crop_ratio: float = 1.25
    flip: float | None = None
    policy: Literal["none", "rand", "trivial"] = "none"
    magnitude: float = 9
    operations: int = 2
    blur: float = 0.0
    erase: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0
    mix_prob: float = 1.0
    patch_drop: float = 0.0

    def __post_init__(self) -> None:
        require_range("augment.crop_scale", self.crop_scale, 0.01, 1)
        require_range("augment.crop_ratio", self.crop_ratio, 1, 10)
        require_range("augment.magnitude", self.magnitude, 0, 30)
        require_range("augment.operations", self.operations, 1, 10)
        require_range("augment.patch_drop", self.patch_drop, 0, 0.99)
        for key in ("flip", "blur", "erase", "mix_prob"):
            require_range(f"augment.{key}", getattr(self, key), 0, 1)
        for key in ("mixup", "cutmix"):
            require_range(f"augment.{key}", getattr(self, key), 0)

    def with_default_flip(self, allows_flip: bool) -> Self:
        """Return the config with `flip` set, by whether the dataset is known to allow flips."""
        if self.flip is not None:
            return self
        return replace(self, flip=0.5 if allows_flip else 0.0)


@dataclass
class ResolutionConfig:
    """The sizes at which a run trains. The table stays on the grid of `size`, and is resampled for the others.

    Args:
        grow_from: Start at this share of `size`, and grow to it a patch at a time, with as many pixels at each size.
        sizes: In place of that, the training sizes, each 224 or HEIGHTxWIDTH.
        shares: Each size's share of the steps. Unset: equal.
        range: In place of sizes, the smallest and largest side. Every multiple of the patch between them is used.
        aspect: With a range, the most that one side may be times the other.
        order: For sizes or a range, even mixes them so that any few steps have about their shares, and random draws
            one each step. progressive takes them as listed, or smallest first.
        batch_follows: Keep the pixels per batch constant. data.batch_size is then the batch at `size`.
        max_patches: Train on at most this many of an image's patches, so that a large size costs as a small one does.
        val_sizes: Validate at these sizes as well as at `size`.
    """

    grow_from: float = 1.0
    sizes: list[int | str] | None = None
    shares: list[float] | None = None
    range: tuple[int, int] | None = None
    aspect: float = 1.0
    # In a short run, even scores about a point above random.
    order: SizeOrder = "even"
    batch_follows: bool = False
    max_patches: int | None = None
    val_sizes: list[int | str] | None = None

    def __post_init__(self) -> None:
        for size in (*(self.sizes or ()), *(self.val_sizes or ()), *(self.range or ())):
            parse_size(size)
        require_range("resolution.grow_from", self.grow_from, 0.01, 1)
        require_range("resolution.aspect", self.aspect, 1, 16)
        require_range("resolution.max_patches", self.max_patches, 1)
        if self.sizes and self.range:
            raise UserError("resolution.sizes and resolution.range are both set. Set one of them to null.")
        if self.aspect != 1 and not self.range:
            raise UserError("resolution.aspect applies to a range. In resolution.sizes, write rectangles as 24x32.")
        if self.shares:
            are_positive = all(0 < share < math.inf for share in self.shares)
            if len(self.shares) != len(self.sizes or ()) or not are_positive:
                raise UserError("resolution.shares needs one number above 0 for each of resolution.sizes.")

    @property
    def is_multi_size(self) -> bool:
        """Whether training uses any size but the model's own."""
        return bool(self.sizes or self.range) or self.grow_from < 1

    def training_sizes(self, native_size: Size, patch: Size) -> list[tuple[Size, float]]:
        """Return each training size with its share of the steps. The shares sum to one."""
        if self.range:
            weighted = self._sizes_in_range(*self.range, patch)
        elif self.sizes:
            weights = self.shares or [1.0] * len(self.sizes)
            weighted = list(zip(map(parse_size, self.sizes), weights, strict=True))
        else:
            weighted = self._growing_sizes(native_size, patch)
        for size, _ in weighted:
            patch_grid(size, patch)
        total = sum(weight for _, weight in weighted)
        return [(size, weight / total) for size, weight in weighted]

    def validation_sizes(self, native_size: Size) -> list[Size]:
        """Return the sizes to validate at, the native one first."""
        return list(dict.fromkeys([native_size, *map(parse_size, self.val_sizes or ())]))

    def _growing_sizes(self, native_size: Size, patch: Size) -> list[tuple[Size, float]]:
        """Grow a patch at a time, with weights that give each size as many pixels in all."""
        last_side = max(patch_grid(native_size, patch))
        first_side = max(round(self.grow_from * last_side), 1)
        sizes = scaled_sizes(native_size, patch, [side / last_side for side in range(first_side, last_side + 1)])
        if self.batch_follows:
            return [(size, 1.0) for size in sizes]
        return [(size, 1 / math.prod(size)) for size in sizes]

    def _sizes_in_range(self, low: int, high: int, patch: Size) -> list[tuple[Size, float]]:
        """List the multiples of the patch between two sides, smallest first, with their weights."""
        # A range past the limit on patches is refused before its sizes are listed.
        largest = (max(high // patch[0], 1) * patch[0], max(high // patch[1], 1) * patch[1])
        patch_grid(largest, patch)

        heights = range(math.ceil(low / patch[0]) * patch[0], high + 1, patch[0])
        widths = range(math.ceil(low / patch[1]) * patch[1], high + 1, patch[1])
        weighted = []
        for height in heights:
            # Every height is as likely as any other, however many widths it allows.
            allowed = [width for width in widths if max(height / width, width / height) <= self.aspect]
            weighted += [((height, width), 1 / len(allowed)) for width in allowed]
        if not weighted:
            raise UserError(f"resolution.range, {low} to {high}, holds no multiple of the patch. Give [least, most].")
        return sorted(weighted, key=lambda entry: math.prod(entry[0]))
