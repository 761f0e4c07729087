"""The scores that close a job, on images that it did not train on."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np
from torch import Tensor

from vitpe.adaptation.exam import Exam, percent
from vitpe.evaluation.intervals import evidence, paired_difference
from vitpe.evaluation.metrics import mean_average_precision, softmax_logits
from vitpe.evaluation.recommend import RISK, Verdict
from vitpe.evaluation.results import Difference
from vitpe.models.vit import ViT

Measure = Literal["top-1", "estimated top-1", "feature cosine"]


@dataclass
class FinalScore:
    """Points are in percent.

    Attributes:
        native: The native model's top-1, like the adapted model's `top1`. None without labels.
        change: What the adapted model gains over the native one, by the `measure`.
        verdict: Whether it stays within the points that were asked for, if any were.
    """

    split: str
    images: int
    measure: Measure
    native: float | None
    top1: float | None
    agreement: float
    change: Difference
    verdict: Verdict | None


@dataclass
class LabelCheck:
    """Top-1 in percent, on so many `images` of a `split`. `change` is what training gained over `auto`."""

    split: str
    images: int
    native: float
    auto: float
    adapted: float
    change: Difference


def check_labels(exam: Exam, start: ViT, adapted: ViT, outputs: list[int]) -> tuple[LabelCheck, bool]:
    """Compare the models by the labels, and return whether training did harm.

    Coming closer to the native model need not make one more accurate. With several labels for an image, a fall in
    mean average precision is harm too.
    """
    start_logits = exam.mark(start).outputs
    adapted_logits = exam.mark(adapted).outputs
    native = _hits(exam.native.outputs, exam, outputs)
    before = _hits(start_logits, exam, outputs)
    after = _hits(adapted_logits, exam, outputs)
    change = paired_difference(after, before, groups=exam.split.group_numbers)
    fell = change.points < 0
    if exam.split.multi_label:
        fell = fell or _map(adapted_logits, exam, outputs) < _map(start_logits, exam, outputs)
    return LabelCheck(exam.split.name, len(exam), _top1(native), _top1(before), _top1(after), change), fell


def final_score(exam: Exam, model: ViT, outputs: list[int] | None, within: float | None) -> FinalScore:
    """`outputs` has the model's output for each class of the data, if its labels can be used."""
    marks, native, top1 = exam.mark(model), None, None
    groups = exam.split.group_numbers
    measure: Measure = "estimated top-1" if model.classes else "feature cosine"
    if outputs is None:
        # Few images differ, so like a count of them it needs the padding that keeps it from looking certain.
        losses = marks.loss.cpu().double().numpy()
        change = paired_difference(np.zeros(len(exam)), losses, padded=bool(model.classes), groups=groups)
    else:
        ours, theirs = (_hits(logits, exam, outputs) for logits in (marks.outputs, exam.native.outputs))
        measure, change = "top-1", paired_difference(ours, theirs, groups=groups)
        top1, native = _top1(ours), _top1(theirs)
    verdict: Verdict | None = None
    if within is not None:
        found, bar = evidence(change, len(exam), -within), NormalDist().inv_cdf(1 - RISK / 2)
        verdict = "holds" if found > bar else "loses" if found < -bar else "unclear"
    return FinalScore(exam.split.name, len(exam), measure, native, top1, percent(marks.agreement), change, verdict)


def _hits(logits: Tensor, exam: Exam, outputs: list[int]) -> np.ndarray:
    if exam.split.multi_label:
        return exam.split.labels[np.arange(len(exam)), logits[:, outputs].argmax(1).cpu().numpy()]
    return softmax_logits(logits).argmax(1).cpu().numpy() == np.array(outputs)[exam.split.labels]


def _map(logits: Tensor, exam: Exam, outputs: list[int]) -> float:
    return mean_average_precision(logits[:, outputs].cpu().numpy(), exam.split.labels)


def _top1(hits: np.ndarray) -> float:
    return 100 * float(hits.mean())
