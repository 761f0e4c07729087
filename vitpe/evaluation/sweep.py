"""Scoring many sizes and methods in one pass over the images."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.data.config import DataConfig
from vitpe.data.loading.views import EvalTransform, ViewBatch, ViewBatches, read_batches
from vitpe.data.split import Split
from vitpe.evaluation.inference import ModelOutput, infer_with_patches
from vitpe.evaluation.intervals import Outcome, accuracy_interval, gain, jackknife
from vitpe.evaluation.metrics import (
    Tally,
    agreement,
    best_guess,
    head_scores,
    neighbour_scores,
    neighbour_votes,
    softmax_logits,
)
from vitpe.evaluation.patch_features import patch_agreement, shows_the_same
from vitpe.evaluation.results import NATIVE_COST_METHODS, Difference, Row, SweepResults
from vitpe.models.cost import forward_flops
from vitpe.models.resize import ResizeSpec, plan_resize, resize_model
from vitpe.models.vit import ViT
from vitpe.sizes import Size
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware, to_device

_BATCH_BYTES = 2**26
# About ten seconds of two cores, so that progress shows and an interrupted sweep has something to write.
_CPU_BATCH_FLOPS = 1e12


@dataclass
class EvalModel:
    """A model to score.

    Attributes:
        cells: The move for each size and method.
        outputs: For each class of the data, the index of the model's output. None if its head is not scored.
        classifies: Its outputs are taken as logits. Otherwise its features are compared.
    """

    name: str
    model: ViT
    cells: dict[tuple[Size, str], ResizeSpec]
    outputs: Sequence[int] | None
    classifies: bool


class Scored(NamedTuple):
    """A row, with the moved model and the per-image scores behind it."""

    row: Row
    subject: EvalModel
    model: ViT
    tally: Tally


@dataclass(eq=False)
class _Pass:
    """One moved model on one view. Cells that come to the same thing share a pass."""

    subject: EvalModel
    move: ResizeSpec
    view: EvalTransform
    model: ViT
    native: "_Pass | None" = None
    tally: Tally = field(default_factory=Tally)
    bank: Tensor | None = None

    def run(self, images: Tensor, hardware: Hardware) -> ModelOutput:
        native = (self.native or self).model
        skips_head = bool(self.model.spec.classes) and not self.subject.classifies
        return infer_with_patches(self.model, images, hardware, native.grid_at(native.size), skips_head)

    @cached_property
    def has_the_native_regions(self) -> bool:
        """Whether its patch features describe the regions that the native ones do, in the same space."""
        native = self.native or self
        crops = {(each.view.preprocessing.crop_pct, each.view.preprocessing.crop_mode) for each in (self, native)}
        return (
            len(crops) == 1
            and shows_the_same(native.model, self.view.size)
            and _share_features(self.model, native.model)
        )


class Sweep:
    def __init__(
        self, subjects: Sequence[EvalModel], config: DataConfig, hardware: Hardware, mask_logits: bool = False
    ) -> None:
        self.subjects, self.config, self.hardware, self.mask_logits = subjects, config, hardware, mask_logits
        self.unreadable: list[str] = []
        self._bank_labels = torch.empty(0)
        self._passes: dict[tuple[int, Size, ResizeSpec], _Pass] = {}
        self._cells: list[tuple[str, _Pass]] = []
        self._native = self._own_native(subjects[0])
        for subject in subjects:
            # Another model's outputs are comparable only if they mean the same, as after `adapt` or `finetune`.
            native = self._native if _comparable(subject, subjects[0]) else self._own_native(subject)
            for (size, method), move in subject.cells.items():
                self._cells.append((method, self._pass(subject, size, move)))
                self._cells[-1][1].native = native

    def run(self, split: Split, bank: Split | None = None) -> SweepResults:
        """Ctrl-C ends the sweep early, with results for the images that every pass has seen."""
        passes, partial = list(self._passes.values()), False
        if split.labelled and bank is not None:
            self._fill_banks([item for item in passes if item.subject.outputs is None], bank)
        unreadable_in_bank = len(self.unreadable)
        firsts = []
        try:
            for batch, images in self._batches(passes, split, "Scoring"):
                firsts.append(int(batch.indices[0]))
                self._score(
                    passes, images, batch.labels.to(self.hardware.device) if split.labelled else None, batch.indices
                )
        except KeyboardInterrupt:
            whole = min(len(item.tally.batches) for item in passes)
            for item in passes:
                del item.tally.batches[whole:], item.tally.seconds[whole:]
            partial = True

        scored = _from_all_ranks(firsts, [item.tally.batches for item in passes])
        seconds = _from_all_ranks(firsts, [item.tally.seconds for item in passes])
        for item, batches, times in zip(passes, scored, seconds, strict=True):
            item.tally = Tally(batches, times, split.group_numbers)
        partial = any(distributed.all_gather(partial))
        if not scored[0]:
            raise KeyboardInterrupt if partial else split.nothing_readable()
        unreadable = sum(distributed.all_gather(len(self.unreadable) - unreadable_in_bank))
        split.require_enough_readable(unreadable, self.config.max_unreadable)

        baselines: dict[Size, _Pass] = {}
        for _, item in sorted(self._cells, key=lambda cell: cell[0] in NATIVE_COST_METHODS):
            baselines.setdefault(item.view.size, item)
        rows = [self._row(method, item, baselines[item.view.size]) for method, item in self._cells]
        return SweepResults(
            rows,
            native=self._row(self._native.move.kernel, self._native, self._native),
            dataset=self.config.dataset or "",
            split=split.name,
            images=len(split),
            hardware=str(self.hardware),
            partial=partial,
            masked_logits=self.mask_logits,
            unreadable=sorted(chain.from_iterable(distributed.all_gather(self.unreadable))),
        )

    def native_outcome(self) -> Outcome:
        return self._native.tally.outcome()

    def scored(self, results: SweepResults) -> list[Scored]:
        """The native model, and then each row."""
        passes = [self._native, *(item for _, item in self._cells)]
        rows = [results.native, *results.rows]
        return [Scored(row, item.subject, item.model, item.tally) for row, item in zip(rows, passes, strict=True)]

    def _pass(self, subject: EvalModel, size: Size, move: ResizeSpec) -> _Pass:
        key = (id(subject), size, move)
        if key not in self._passes:
            view = EvalTransform(size, subject.model.spec.preprocessing)
            self._passes[key] = _Pass(subject, move, view, resize_model(subject.model, move))
        return self._passes[key]

    def _own_native(self, subject: EvalModel) -> _Pass:
        spec = subject.model.spec
        return self._pass(subject, spec.size, plan_resize(subject.model, spec.size, spec.method))

    def _batches(self, passes: list[_Pass], split: Split, title: str) -> Iterator[tuple[ViewBatch, list[Tensor]]]:
        """This rank's batches, with their images for each pass, in a seeded order so that any part is a fair sample."""
        views = list(dict.fromkeys(item.view for item in passes))
        most = _BATCH_BYTES // sum(view.bytes_per_image for view in views)
        if self.hardware.device.type == "cpu":
            flops = sum(forward_flops(item.model, item.move.size) for item in passes)
            most = min(most, max(int(_CPU_BATCH_FLOPS / flops), 16))
        order = np.random.default_rng(0).permutation(len(split))
        batches = ViewBatches(split, views, max(min(self.config.batch_size, most), 1), order)
        device, own = self.hardware.device, range(distributed.rank(), len(batches), distributed.world_size())
        for batch in read_batches(batches, f"{title} {split.name}", self.config.workers, device, self.unreadable, own):
            on_device = [to_device(view, device) for view in batch.views]
            yield batch, [on_device[views.index(item.view)] for item in passes]

    def _fill_banks(self, passes: list[_Pass], bank: Split) -> None:
        if not passes:
            return
        firsts: list[int] = []
        columns: list[list[Tensor]] = [[] for _ in range(1 + len(passes))]
        for batch, images in self._batches(passes, bank, "Indexing"):
            firsts.append(int(batch.indices[0]))
            features = (item.run(own, self.hardware).outputs.cpu() for item, own in zip(passes, images, strict=True))
            for column, part in zip(columns, (batch.labels, *features), strict=True):
                column.append(part)
        labels, *banks = _from_all_ranks(firsts, columns)
        if not labels:
            raise bank.nothing_readable()
        bank.require_enough_readable(sum(distributed.all_gather(len(self.unreadable))), self.config.max_unreadable)
        self._bank_labels = torch.cat(labels).to(self.hardware.device)
        for item, parts in zip(passes, banks, strict=True):
            item.bank = F.normalize(torch.cat(parts).to(self.hardware.device))

    def _score(self, passes: list[_Pass], images: list[Tensor], labels: Tensor | None, indices: Tensor) -> None:
        natives: dict[_Pass, ModelOutput] = {}
        for item, own in zip(passes, images, strict=True):
            self.hardware.synchronize()
            start = time.perf_counter()
            output, patches = item.run(own, self.hardware)
            self.hardware.synchronize()
            seconds = time.perf_counter() - start
            if self.mask_logits and item.subject.outputs and output.shape[1] > 1:
                present = list(item.subject.outputs)
                output, unmasked = torch.full_like(output, -torch.inf), output
                output[:, present] = unmasked[:, present]
            if item.native in (None, item):
                natives[item] = ModelOutput(output, patches)
            native = natives[item.native or item]
            scores = self._image_scores(item, output, native.outputs, labels) | {"index": indices}
            if item.has_the_native_regions:
                scores["patches"] = patch_agreement(patches, native.patches)
            item.tally.seconds.append(seconds)
            # Small tensors that are kept lie between the large freed ones, which glibc then cannot use again.
            item.tally.batches.append({name: values.cpu().numpy().copy() for name, values in scores.items()})

    def _image_scores(self, item: _Pass, output: Tensor, native: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        scores = {"agrees": agreement(output, native, item.subject.classifies)}
        if labels is None and not item.subject.classifies:
            return scores
        if labels is None:
            return scores | best_guess(softmax_logits(output), item.model.spec.multi_label and output.shape[1] > 1)
        scores["label"] = labels > 0 if labels.ndim == 2 else labels
        if item.bank is None:
            outputs = torch.tensor(item.subject.outputs, device=labels.device)
            return scores | head_scores(output, labels, outputs, item.model.spec.multi_label)
        votes = neighbour_votes(
            output, item.bank, self._bank_labels, 1 + max(int(self._bank_labels.max()), int(labels.max()))
        )
        return scores | neighbour_scores(votes, labels)

    def _row(self, method: str, item: _Pass, baseline: _Pass) -> Row:
        tally, top1 = item.tally, item.tally.mean("top1")
        hits = tally.in_order("top1")
        count = sum(len(batch["agrees"]) for batch in tally.batches)
        precision = jackknife(*tally.average_precisions) if tally.average_precisions else None
        # Agreement with one model says nothing beside agreement with another.
        comparable = top1 is not None or (item.native or item) is self._native
        scored_by: Any = "agreement" if top1 is None else "head" if item.bank is None else "knn"
        return Row(
            source=item.subject.name,
            size=item.view.size,
            method=method,
            n=count,
            scored_by=scored_by,
            top1=top1,
            top1_interval=None if hits is None else accuracy_interval(hits, tally.groups_in_order()),
            top5=tally.mean("top5"),
            loss=tally.mean("loss", scale=1),
            calibration_error=tally.calibration_error(),
            agreement=tally.mean("agrees") or 0.0,
            tokens=item.model.tokens_at(item.move.size),
            gflops=forward_flops(item.model, item.move.size) / 1e9,
            images_per_second=tally.images_per_second(),
            preprocessing=asdict(item.view.preprocessing),
            settings=item.move.settings(item.model) if method == "auto" or item.move.patch else {},
            versus_native=_difference(item, item.native or item),
            versus_baseline=_difference(item, baseline) if comparable or item.subject is baseline.subject else None,
            versus_reference=_difference(item, self._native) if comparable else None,
            balanced_top1=tally.balanced_top1(),
            map=precision.points if precision else None,
            map_interval=(max(precision.low, 0), min(precision.high, 100)) if precision else None,
            patch_agreement=tally.mean("patches"),
        )


def _from_all_ranks(firsts: list[int], columns: list[list[Any]]) -> list[list[Any]]:
    """Join each column's batches, ordered by their first image, so that sums do not depend on the number of ranks."""
    rows = sorted(
        chain.from_iterable(distributed.all_gather(list(zip(firsts, *columns, strict=False)))), key=itemgetter(0)
    )
    return [[row[place] for row in rows] for place in range(1, len(columns) + 1)]


def _comparable(subject: EvalModel, other: EvalModel) -> bool:
    if subject.classifies or other.classifies:
        return subject.classifies == other.classifies and subject.model.spec.classes == other.model.spec.classes
    return subject.model.spec.projection == other.model.spec.projection and _share_features(subject.model, other.model)


def _share_features(model: ViT, other: ViT) -> bool:
    """Features share a space only if one model came from the other, and then their matrices are nearly equal."""
    ours, theirs = (
        [weight for weight in each.adapter.blocks.parameters() if weight.ndim == 2][-1] for each in (model, other)
    )
    return ours.shape == theirs.shape and F.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0).item() > 0.5


def _difference(item: _Pass, other: _Pass) -> Difference | None:
    return None if item is other else gain(item.tally.outcome(), other.tally.outcome())
