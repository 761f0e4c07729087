"""Whether the student is shown crops of a lesson, which are marked against the teacher's answer for the whole of it."""

import numpy as np

from vitpe.adaptation.exam import Exam
from vitpe.adaptation.lessons import random_boxes
from vitpe.data.config import AugmentConfig
from vitpe.data.transforms.resize import crop_batch
from vitpe.evaluation.inference import infer
from vitpe.evaluation.metrics import similarity

CROPS, NO_CROPS = AugmentConfig(crop_scale=0.55, crop_ratio=1.2), AugmentConfig(crop_scale=1, crop_ratio=1)
_LEAST_IMAGES, _SHARE_OF_THE_EXAM = 32, 0.5
# Training closes about half of the student's gap, and cannot come nearer than its answers are right.
_MOST_OF_THE_GAP = 0.4


def crops_help(exam: Exam, closeness: float, seed: int) -> bool:
    """They add variety, but mislead if the teacher itself sees a crop otherwise. `closeness` is the student's, in %."""
    if exam.dense:
        return False
    teacher, count = exam.teacher, max(_LEAST_IMAGES, round(_SHARE_OF_THE_EXAM * len(exam)))
    whole = exam.images(teacher.size)[:count].float()
    boxes = random_boxes(whole, None, CROPS, np.random.default_rng(seed))
    crops = crop_batch(whole, boxes, teacher.size, teacher.preprocessing.interpolation).round().clamp(0, 255).byte()
    alike = similarity(infer(teacher, crops, exam.hardware), exam.native.outputs[:count], bool(teacher.classes))
    return 1 - alike.mean().item() < _MOST_OF_THE_GAP * (1 - closeness / 100)
