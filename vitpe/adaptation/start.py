"""What a job decides before it trains: the held-out images, the student's start, the teacher and the labels."""

import itertools
import logging
import time
from functools import partial

from vitpe.adaptation.budget import Limits
from vitpe.adaptation.data import should_crop
from vitpe.adaptation.schedule import default_batch_size, expected_passes
from vitpe.adaptation.search import affordable_grids, search
from vitpe.adaptation.splits import AdaptSplits
from vitpe.adaptation.state import AdaptConfig, AdaptState
from vitpe.adaptation.validation import MIN_VAL_IMAGES, ValidationSet, mean_percent, passes_per_image
from vitpe.errors import UserError
from vitpe.evaluation.inference import is_for_patch_features
from vitpe.models.resize import ResizeSpec, plan_resize, resize_model, with_patch_size
from vitpe.models.vit import ViT, forward_flops, relative_cost
from vitpe.sizes import Size, image_size, patch_grid
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware

logger = logging.getLogger(__name__)

# Validation's share of the images and of the budget. A search rests on those images, so it gets more.
_VAL_IMAGE_SHARE = 0.1
_VAL_BUDGET_SHARE = 0.04
_SEARCH_VAL_SHARE = 0.2
_MAX_VAL_IMAGES = 512
# How often each validation image is run at the new size, and what a size that is still to be searched is taken to cost.
_EXPECTED_VALIDATIONS = 5
_EXPECTED_SEARCH_COMPUTE = 0.5
_TEST_BUDGET_SHARE = 0.15
_MIN_TEST_IMAGES = 100
_MAX_TEST_IMAGES = 10_000

# The sizes that a teacher is tried at, as the most that each may cost of the native compute.
_TEACHER_COMPUTE_SHARES = (1 / 3, 0.55, 1)
_MIN_TEACHER_COST_OVER_STUDENT = 2.5
# A teacher may be this share as far from the native outputs as the untrained student is.
_MAX_TEACHER_ERROR_SHARE = 0.35
# A job that can run all its images through a larger teacher for this share of its budget has no use for a cheaper one.
_MAX_TEACHER_BUDGET_SHARE = 0.7
# Calibrating a teacher costs about a tenth of this many native passes.
_MIN_PASSES_TO_CALIBRATE_TEACHER = 1_000


def read_validation_set(
    source: ViT, splits: AdaptSplits, config: AdaptConfig, state: AdaptState | None, hardware: Hardware, limits: Limits
) -> ValidationSet:
    """Hold out some images: as many as before for a resumed job, and else a share of the budget."""
    dense_grid = None
    compute = _EXPECTED_SEARCH_COMPUTE
    if config.size is not None:
        size = _size_at_native_patch(source, config.size, config.patch)
        if is_for_patch_features(source, size):
            dense_grid = source.grid_at(size)
        compute = forward_flops(source, size) / forward_flops(source, source.size)

    image_share = _SEARCH_VAL_SHARE if config.is_search else _VAL_IMAGE_SHARE
    budget_share = _SEARCH_VAL_SHARE if config.is_search else _VAL_BUDGET_SHARE
    teacher_passes = passes_per_image(source, dense_grid)
    teacher_share = budget_share * teacher_passes / (teacher_passes + _EXPECTED_VALIDATIONS * compute)
    max_images = min(round(image_share * len(splits.train)), _MAX_VAL_IMAGES)
    if limits.passes is not None:
        max_images = min(max_images, round(teacher_share * limits.passes / teacher_passes))
    max_images = max(max_images, MIN_VAL_IMAGES)
    max_seconds = None
    if state is not None:
        max_images = state.num_val_images
    elif limits.deadline is not None:
        max_seconds = teacher_share * (limits.deadline - time.monotonic())
    images = splits.held_out(max_images)
    return ValidationSet.compute(source, images, hardware, splits.config.workers, dense_grid, max_seconds)


def choose_start(val_set: ValidationSet, splits: AdaptSplits, config: AdaptConfig, limits: Limits) -> AdaptState:
    """Calibrate `auto` at the given size, or search for one, and choose what the student learns from."""
    source = val_set.teacher
    passes = limits.passes_left(val_set.seconds_per_pass)
    uses_labels = _should_use_labels(val_set, splits, config.labels)
    if config.size is None:
        class_outputs = splits.class_outputs if uses_labels else None
        resize, candidates = search(val_set, config.within, config.compute, class_outputs)
    else:
        calibrated = val_set.calibrate(_size_at_native_patch(source, config.size, config.patch))
        resize = with_patch_size(calibrated, source, config.patch or source.patch)
        candidates = []
    initial = resize_model(source, resize)
    interpolated = plan_resize(source, image_size(initial.grid_at(initial.size), source.patch), "timm")
    timm_metrics = val_set.evaluate(resize_model(source, with_patch_size(interpolated, source, initial.patch)))
    auto_metrics = val_set.evaluate(initial)
    similarity = mean_percent(auto_metrics.similarity)

    if config.steps is not None:
        batch_size = config.batch_size or default_batch_size(initial, val_set.hardware.device)
        passes = min(passes, expected_passes(source, initial, config.steps * batch_size))
    num_test_images = len(splits.test or ())
    if splits.config.limit_val is None:
        affordable = _TEST_BUDGET_SHARE * passes / _passes_per_test_image(relative_cost(initial, source), config)
        num_test_images = int(min(num_test_images, max(affordable, _MIN_TEST_IMAGES), _MAX_TEST_IMAGES))

    num_images = len(splits.without_held_out(val_set.num_drawn))
    teacher = choose_teacher(val_set, initial, similarity, num_images, distributed.world_size() * passes)
    allows_crops = should_crop(val_set, similarity, splits.config.seed)
    return AdaptState(
        resize=resize,
        num_val_images=val_set.num_drawn,
        num_test_images=num_test_images,
        agreement={"timm": mean_percent(timm_metrics.agreement), "auto": mean_percent(auto_metrics.agreement)},
        similarity=similarity,
        candidates=candidates,
        uses_labels=uses_labels,
        allows_crops=allows_crops,
        teacher=teacher,
        setup_passes=val_set.passes,
        validates_on_test=splits.val is not None,
    )


def choose_teacher(
    val_set: ValidationSet, student: ViT, student_similarity: float, num_images: int, passes: float
) -> ResizeSpec | None:
    """Return the cheapest resize of the source that is still a good teacher, or None for its native size.

    A smaller teacher reads more images for the same compute, until there are no more to read.

    Args:
        val_set: The held-out images, with the source and its native outputs.
        student: The student before training.
        student_similarity: That of its outputs to the native ones, in percent.
        num_images: The number of training images.
        passes: The job's budget, in native passes.
    """
    source = val_set.teacher
    if passes < _MIN_PASSES_TO_CALIBRATE_TEACHER:
        return None
    for share, next_share in itertools.pairwise(_TEACHER_COMPUTE_SHARES):
        affords_next = num_images * next_share <= _MAX_TEACHER_BUDGET_SHARE * passes
        if affords_next or share < _MIN_TEACHER_COST_OVER_STUDENT * relative_cost(student, source):
            continue
        resize = val_set.calibrate(image_size(affordable_grids(source, share)[-1], source.patch))
        similarity = mean_percent(val_set.evaluate(resize_model(source, resize)).similarity)
        if 100 - similarity <= _MAX_TEACHER_ERROR_SHARE * (100 - student_similarity):
            return resize
    return None


def _should_use_labels(val_set: ValidationSet, splits: AdaptSplits, asked: bool | None) -> bool:
    """Return whether to learn from the labels. Unless they are asked for, the source has to show that they fit it."""
    if asked is False:
        return False
    if splits.class_outputs is None or not (splits.train.has_labels and val_set.split.has_labels):
        if asked:
            raise UserError("The images have no labels that name the model's classes. Leave labels out.")
        return False
    if asked:
        return True
    if val_set.teacher_fits_labels(splits.class_outputs):
        return True
    accuracy = val_set.teacher_accuracy(splits.class_outputs)
    logger.info(f"The model gets only {accuracy:.0%} of the held-out labels right, so they are not learned from.")
    return False


def should_score_labels(images: ValidationSet, splits: AdaptSplits, state: AdaptState) -> bool:
    """Return whether the labels of some images may judge the student: if it learned such, or they fit the source."""
    if splits.class_outputs is None or not images.split.has_labels:
        return False
    if state.uses_labels or distributed.run_on_rank_zero(partial(images.teacher_fits_labels, splits.class_outputs)):
        return True
    logger.info("The source does little better than guessing on the labels, so they are not scored.")
    return False


def passes_after_training(initial: ViT, val_set: ValidationSet, config: AdaptConfig, state: AdaptState) -> float:
    """Return the most native passes that the last validations and the test images take."""
    compute = relative_cost(initial, val_set.teacher)
    return 3 * len(val_set) * compute + state.num_test_images * _passes_per_test_image(compute, config)


def _passes_per_test_image(compute: float, config: AdaptConfig) -> float:
    """Count the teacher, the student before and after training, and the final score of a search."""
    return 1 + (3 if config.is_search else 2) * compute


def _size_at_native_patch(model: ViT, size: Size, patch: Size | None) -> Size:
    """Return the size that gives the same grid without a change of patch."""
    return image_size(patch_grid(size, patch or model.patch), model.patch)
