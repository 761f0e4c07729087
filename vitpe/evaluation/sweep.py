"""Scoring many models, sizes and methods together, so that each image is read and decoded once."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.data.config import DataConfig
from vitpe.data.eval_batches import EvalBatch, EvalBatches, EvalTransform, read_batches
from vitpe.data.split import Split
from vitpe.evaluation.inference import ModelOutput, infer_with_patches, shows_native_region
from vitpe.evaluation.intervals import Outcome, accuracy_interval, compare_outcomes, jackknife
from vitpe.evaluation.metrics import (
    PerImageScores,
    head_prediction,
    head_scores,
    knn_scores,
    output_agreement,
    patch_agreement,
)
from vitpe.evaluation.results import NATIVE_COST_METHODS, Difference, Row, ScoredBy, SweepResults
from vitpe.models.resize import ResizeSpec, plan_resize, resize_model
from vitpe.models.vit import ViT, forward_flops
from vitpe.sizes import Size
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware, to_device

_MAX_BATCH_BYTES = 2**26
# About ten seconds of two cores, so that progress shows and an interrupted sweep has something to write.
_MAX_CPU_BATCH_FLOPS = 1e12
_MIN_CPU_BATCH_SIZE = 16
# Two models are related if the cosine between their last weight matrices is above this.
_RELATED_WEIGHTS_COSINE = 0.5
# Classes count as equal in size if the smallest is within this share of the largest.
_EQUAL_CLASSES_TOLERANCE = 0.1


@dataclass
class EvalModel:
    """A model to score, with the resizes to score it at.

    Attributes:
        name: The `source` of its rows.
        model: The model at its native size.
        resizes: The resize for each size and method. Each gives a row.
        output_indices: For each class of the data, the index of the model's output. None if the head is not scored
            against labels.
        uses_head: Whether its outputs are taken as logits. Otherwise its features are compared.
        probes: Models with the same classes and a head of their own, each of which is scored at its size in place of a
            resized `model`.
    """

    name: str
    model: ViT
    resizes: dict[tuple[Size, str], ResizeSpec]
    output_indices: Sequence[int] | None
    uses_head: bool
    probes: Mapping[Size, ViT] = field(default_factory=dict)


class ScoredRow(NamedTuple):
    """A row, with the resized model and the per-image scores behind it."""

    row: Row
    source: EvalModel
    model: ViT
    scores: PerImageScores


@dataclass(eq=False)
class _Variant:
    """One resized model on images of one size. Methods that come to the same resize share a variant.

    Attributes:
        source: The model that it was resized from.
        resize: What was done to that model.
        transform: How images are prepared. With `rescale`, their size is not the model's.
        model: The resized model.
        native: The variant at a native size that its outputs are compared with, which may be itself.
        scores: Its scores so far.
        knn_bank: Its features of the training images, at unit length, if it is scored by nearest neighbours.
    """

    source: EvalModel
    resize: ResizeSpec
    transform: EvalTransform
    model: ViT
    native: "_Variant" = field(init=False, repr=False)
    scores: PerImageScores = field(default_factory=PerImageScores)
    knn_bank: Tensor | None = None

    def __post_init__(self) -> None:
        self.native = self

    def infer(self, images: Tensor, hardware: Hardware) -> ModelOutput:
        """Return its logits or features, and its patch features on a grid no finer than the native one."""
        native_grid = self.native.model.grid_at(self.native.model.size)
        skip_head = bool(self.model.spec.classes) and not self.source.uses_head
        return infer_with_patches(self.model, images, hardware, max_grid=native_grid, pre_logits=skip_head)

    @cached_property
    def has_comparable_patches(self) -> bool:
        """Whether its patch features describe the regions that the native ones do, in the same feature space."""
        preprocessing = self.transform.preprocessing
        native_preprocessing = self.native.transform.preprocessing
        return (
            preprocessing.crop_pct == native_preprocessing.crop_pct
            and preprocessing.crop_mode == native_preprocessing.crop_mode
            and shows_native_region(self.native.model, self.transform.size)
            and _share_feature_space(self.model, self.native.model)
        )

    @property
    def scored_by(self) -> ScoredBy:
        """How its outputs were scored."""
        if not self.scores.has("top1"):
            return "agreement"
        return "head" if self.knn_bank is None else "knn"


class Sweep:
    """One pass over a split that scores every model at each of its sizes and methods.

    In a distributed job each rank scores its share of the batches, and every rank ends with all the results.

    Args:
        models: The models. The first, at its native size, is the reference for every row.
        config: The data settings, for the batch size, the workers and the share of images that may be unreadable.
        hardware: The device and precision to run at.
        mask_logits: Rule out the outputs for classes that the data lacks.
    """

    def __init__(
        self, models: Sequence[EvalModel], config: DataConfig, hardware: Hardware, mask_logits: bool = False
    ) -> None:
        self.config = config
        self.hardware = hardware
        self.mask_logits = mask_logits
        self._unreadable: list[str] = []
        self._knn_labels = torch.empty(0)
        # Each native variant is added before those that are compared with it, and so it runs before them.
        self._variants: dict[tuple[int, Size, ResizeSpec], _Variant] = {}
        # The method and the variant of each row.
        self._rows: list[tuple[str, _Variant]] = []

        self._reference = self._add_native_variant(models[0])
        for source in models:
            # Another model's outputs are comparable only if they mean the same, as after `adapt` or `finetune`.
            if _have_comparable_outputs(source, models[0]):
                native = self._reference
            else:
                native = self._add_native_variant(source)
            for (size, method), resize in source.resizes.items():
                variant = self._add_variant(source, size, resize)
                variant.native = native
                self._rows.append((method, variant))

    def run(self, split: Split, knn_split: Split | None = None) -> SweepResults:
        """Score a split. Ctrl-C ends the sweep early, with results for the images that every variant has seen.

        Args:
            split: The images to score.
            knn_split: Labelled images, in which a model whose head is not scored finds its nearest neighbours.
        """
        variants = list(self._variants.values())
        knn_variants = [variant for variant in variants if variant.source.output_indices is None]
        if knn_variants and split.has_labels and knn_split is not None:
            self._build_knn_banks(knn_variants, knn_split)
        num_unreadable_before = len(self._unreadable)

        first_indices = []
        interrupted = False
        try:
            for batch, variant_images in self._read_batches(variants, split, "Scoring"):
                first_indices.append(int(batch.indices[0]))
                labels = batch.labels.to(self.hardware.device) if split.has_labels else None
                self._score_batch(variants, variant_images, labels, batch.indices)
        except KeyboardInterrupt:
            _drop_unfinished_batch(variants)
            interrupted = True

        _gather_scores(variants, first_indices, split)
        interrupted = any(distributed.all_gather(interrupted))
        if not self._reference.scores.batches:
            if interrupted:
                raise KeyboardInterrupt
            raise split.nothing_readable_error()
        self._require_enough_readable(split, len(self._unreadable) - num_unreadable_before)

        baselines = self._baseline_by_size()
        return SweepResults(
            rows=[self._make_row(method, variant, baselines[variant.transform.size]) for method, variant in self._rows],
            native=self._make_row(self._reference.resize.interpolation, self._reference, baseline=self._reference),
            dataset=self.config.dataset or "",
            split=split.name,
            images=len(split),
            hardware=str(self.hardware),
            partial=interrupted,
            masked_logits=self.mask_logits,
            unreadable=sorted(chain.from_iterable(distributed.all_gather(self._unreadable))),
            chance=self._reference.scores.chance_score(self._reference.source.output_indices),
            unequal_classes=_has_unequal_classes(split),
        )

    def native_outcome(self) -> Outcome:
        """Return the per-image outcome of the first model at its native size, after `run`."""
        return self._reference.scores.outcome()

    def scored_rows(self, results: SweepResults) -> list[ScoredRow]:
        """Return the native row of `run`'s results, and then each other row, with what is behind them."""
        rows = [results.native, *results.rows]
        variants = [self._reference, *(variant for _, variant in self._rows)]
        return [
            ScoredRow(row, variant.source, variant.model, variant.scores)
            for row, variant in zip(rows, variants, strict=True)
        ]

    def _add_variant(self, source: EvalModel, size: Size, resize: ResizeSpec) -> _Variant:
        """Return the variant for this image size and resize, which is created if it is new."""
        key = (id(source), size, resize)
        if key not in self._variants:
            model = source.probes[size] if size in source.probes else resize_model(source.model, resize)
            self._variants[key] = _Variant(source, resize, EvalTransform(size, model.preprocessing), model)
        return self._variants[key]

    def _add_native_variant(self, source: EvalModel) -> _Variant:
        spec = source.model.spec
        return self._add_variant(source, spec.size, plan_resize(source.model, spec.size, spec.method))

    def _read_batches(
        self, variants: list[_Variant], split: Split, title: str
    ) -> Iterator[tuple[EvalBatch, list[Tensor]]]:
        """Yield this rank's batches, each with its images for every variant, on the device."""
        transforms = list(dict.fromkeys(variant.transform for variant in variants))
        # A seeded shuffle, so that what an interrupted sweep has scored is a fair sample.
        order = np.random.default_rng(0).permutation(len(split))
        batches = EvalBatches(split, transforms, self._batch_size(variants, transforms), order)
        batch_numbers = range(distributed.rank(), len(batches), distributed.world_size())
        device = self.hardware.device
        title = f"{title} {split.name}"
        for batch in read_batches(batches, title, self.config.workers, device, self._unreadable, batch_numbers):
            views = [to_device(view, device) for view in batch.views]
            yield batch, [views[transforms.index(variant.transform)] for variant in variants]

    def _batch_size(self, variants: list[_Variant], transforms: list[EvalTransform]) -> int:
        """Return the configured batch size, lowered to limit a batch's memory and, on a CPU, its time."""
        bytes_per_image = sum(transform.bytes_per_image for transform in transforms)
        batch_size = min(self.config.batch_size, _MAX_BATCH_BYTES // bytes_per_image)
        if self.hardware.device.type == "cpu":
            flops_per_image = sum(forward_flops(variant.model, variant.resize.size) for variant in variants)
            batch_size = min(batch_size, max(int(_MAX_CPU_BATCH_FLOPS / flops_per_image), _MIN_CPU_BATCH_SIZE))
        return max(batch_size, 1)

    def _require_enough_readable(self, split: Split, num_unreadable_on_rank: int) -> None:
        num_unreadable = sum(distributed.all_gather(num_unreadable_on_rank))
        split.require_enough_readable(num_unreadable, self.config.max_unreadable)

    def _build_knn_banks(self, variants: list[_Variant], split: Split) -> None:
        """Compute each variant's features of the images that k-NN searches."""
        first_indices = []
        label_batches = []
        feature_batches: list[list[Tensor]] = [[] for _ in variants]
        for batch, variant_images in self._read_batches(variants, split, "Indexing"):
            first_indices.append(int(batch.indices[0]))
            label_batches.append(batch.labels)
            for variant, images, features in zip(variants, variant_images, feature_batches, strict=True):
                features.append(variant.infer(images, self.hardware).outputs.cpu())

        label_batches, *feature_batches = _gather_batches(first_indices, [label_batches, *feature_batches])
        if not label_batches:
            raise split.nothing_readable_error()
        self._require_enough_readable(split, len(self._unreadable))
        self._knn_labels = torch.cat(label_batches).to(self.hardware.device)
        for variant, features in zip(variants, feature_batches, strict=True):
            variant.knn_bank = F.normalize(torch.cat(features).to(self.hardware.device))

    def _score_batch(
        self, variants: list[_Variant], variant_images: list[Tensor], labels: Tensor | None, indices: Tensor
    ) -> None:
        """Run every variant on one batch, and add the batch to its scores."""
        native_outputs: dict[_Variant, ModelOutput] = {}
        for variant, images in zip(variants, variant_images, strict=True):
            self.hardware.synchronize()
            start = time.perf_counter()
            outputs, patches = variant.infer(images, self.hardware)
            self.hardware.synchronize()
            seconds = time.perf_counter() - start

            if self.mask_logits:
                outputs = _mask_absent_classes(outputs, variant.source.output_indices)
            if variant.native is variant:
                native_outputs[variant] = ModelOutput(outputs, patches)
            native = native_outputs[variant.native]

            scores = self._classification_scores(variant, outputs, labels)
            scores["index"] = indices
            scores["agrees"] = output_agreement(outputs, native.outputs, are_logits=variant.source.uses_head)
            if variant.has_comparable_patches:
                scores["patch_agreement"] = patch_agreement(patches, native.patches)
            variant.scores.seconds.append(seconds)
            # Copied, because small tensors that are kept lie between the large freed ones, which glibc then cannot
            # use again.
            variant.scores.batches.append({name: values.cpu().numpy().copy() for name, values in scores.items()})

    def _classification_scores(self, variant: _Variant, outputs: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        """Return a batch's predictions, if the variant makes any, and their scores against the labels, if any."""
        multi_label = variant.model.spec.multi_label
        if labels is None:
            return head_prediction(outputs, multi_label) if variant.source.uses_head else {}
        if variant.knn_bank is None:
            output_indices = torch.tensor(variant.source.output_indices, device=labels.device)
            scores = head_scores(outputs, labels, output_indices, multi_label)
        else:
            scores = knn_scores(outputs, labels, variant.knn_bank, self._knn_labels)
        scores["label"] = labels > 0 if labels.ndim == 2 else labels
        return scores

    def _baseline_by_size(self) -> dict[Size, _Variant]:
        """Return the first row's variant at each size. A method at the native cost counts only if there is no other."""
        baselines: dict[Size, _Variant] = {}
        for _, variant in sorted(self._rows, key=lambda row: row[0] in NATIVE_COST_METHODS):
            baselines.setdefault(variant.transform.size, variant)
        return baselines

    def _make_row(self, method: str, variant: _Variant, baseline: _Variant) -> Row:
        scores = variant.scores
        resize = variant.resize
        has_labels = scores.has("top1")
        has_settings = method == "auto" or resize.patch is not None
        row = Row(
            source=variant.source.name,
            size=variant.transform.size,
            method=method,
            n=sum(scores.batch_sizes()),
            scored_by=variant.scored_by,
            top1=scores.mean("top1"),
            top1_interval=None,
            top5=scores.mean("top5"),
            loss=scores.mean("loss", scale=1),
            calibration_error=scores.calibration_error(),
            agreement=scores.mean("agrees") or 0.0,
            tokens=variant.model.tokens_at(resize.size),
            gflops=forward_flops(variant.model, resize.size) / 1e9,
            images_per_second=scores.images_per_second(),
            preprocessing=asdict(variant.transform.preprocessing),
            settings=resize.settings(variant.model) if has_settings else {},
            versus_native=_difference(variant, variant.native),
            balanced_top1=scores.balanced_top1(),
            patch_agreement=scores.mean("patch_agreement"),
            latency_interval=scores.latency_interval(),
        )
        if has_labels:
            row.top1_interval = accuracy_interval(scores.in_split_order("top1"), scores.groups_in_split_order())
        if scores.jackknife_map:
            precision = jackknife(*scores.jackknife_map)
            row.map = precision.points
            row.map_interval = (max(precision.low, 0), min(precision.high, 100))

        # Agreement with one model says nothing beside agreement with another.
        is_comparable = has_labels or variant.native is self._reference
        if is_comparable:
            row.versus_reference = _difference(variant, self._reference)
        if is_comparable or variant.source is baseline.source:
            row.versus_baseline = _difference(variant, baseline)
        return row


def _difference(variant: _Variant, other: _Variant) -> Difference | None:
    if variant is other:
        return None
    return compare_outcomes(variant.scores.outcome(), other.scores.outcome())


def _has_unequal_classes(split: Split) -> bool:
    """Return whether the classes differ in size by more than a limit or a few left-out images would make them."""
    if not split.has_labels or split.multi_label:
        return False
    _, counts = np.unique(split.labels, return_counts=True)
    return bool(counts.max() - counts.min() > max(1, _EQUAL_CLASSES_TOLERANCE * counts.max()))


def _mask_absent_classes(logits: Tensor, output_indices: Sequence[int] | None) -> Tensor:
    """Set the logits of classes that the data lacks to -inf. Features and a head of one logit are left as they are."""
    if not output_indices or logits.shape[1] == 1:
        return logits
    present = list(output_indices)
    masked = torch.full_like(logits, -torch.inf)
    masked[:, present] = logits[:, present]
    return masked


def _drop_unfinished_batch(variants: list[_Variant]) -> None:
    """Forget the batch that only some variants had scored when the sweep was interrupted."""
    num_finished = min(len(variant.scores.batches) for variant in variants)
    for variant in variants:
        del variant.scores.batches[num_finished:]
        del variant.scores.seconds[num_finished:]


def _gather_scores(variants: list[_Variant], first_indices: list[int], split: Split) -> None:
    """Replace each variant's scores on this rank by those of all the ranks."""
    all_batches = _gather_batches(first_indices, [variant.scores.batches for variant in variants])
    all_seconds = _gather_batches(first_indices, [variant.scores.seconds for variant in variants])
    for variant, batches, seconds in zip(variants, all_batches, all_seconds, strict=True):
        variant.scores = PerImageScores(batches, seconds, split.group_indices)


def _gather_batches(first_indices: list[int], columns: list[list[Any]]) -> list[list[Any]]:
    """Gather lists from all the ranks, in an order that makes their sums independent of the number of ranks.

    Args:
        first_indices: The index of the first image of each of this rank's batches, by which batches are ordered.
            After an interrupt it may be one longer than the columns.
        columns: Lists with one entry for each of this rank's batches.
    """
    local_batches = list(zip(first_indices, zip(*columns, strict=True), strict=False))
    batches = sorted(chain.from_iterable(distributed.all_gather(local_batches)), key=lambda batch: batch[0])
    return [[entries[column] for _, entries in batches] for column in range(len(columns))]


def _have_comparable_outputs(first: EvalModel, second: EvalModel) -> bool:
    """Return whether two models give logits for the same classes, or features in the same space."""
    if first.uses_head != second.uses_head:
        return False
    if first.uses_head:
        return first.model.spec.classes == second.model.spec.classes
    same_projection = first.model.spec.projection == second.model.spec.projection
    return same_projection and _share_feature_space(first.model, second.model)


def _share_feature_space(first: ViT, second: ViT) -> bool:
    """Return whether two models' features can be compared.

    They can only if one model came from the other, and then their weight matrices are nearly equal.
    """
    first_weight = _last_weight_matrix(first)
    second_weight = _last_weight_matrix(second)
    if first_weight.shape != second_weight.shape:
        return False
    return F.cosine_similarity(first_weight.flatten(), second_weight.flatten(), dim=0).item() > _RELATED_WEIGHTS_COSINE


def _last_weight_matrix(model: ViT) -> Tensor:
    return [weight for weight in model.adapter.blocks.parameters() if weight.ndim == 2][-1]
