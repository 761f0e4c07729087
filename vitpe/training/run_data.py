"""A run's datamodule: the public one, serving the batches that the run's schedule names."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from vitpe.config.schema import TrainerConfig
from vitpe.data.balance import sampling_chances
from vitpe.data.config import AugmentConfig, DataConfig, ResolutionConfig
from vitpe.data.datamodule import ImageDataModule
from vitpe.data.holdout import as_recorded
from vitpe.data.leakage import NoScore
from vitpe.data.loading.loaders import EvalLoader, TrainLoader
from vitpe.data.loading.schedule import BatchPlan, BatchSchedule, Stage
from vitpe.data.split import Split
from vitpe.models.vit import ViT
from vitpe.utils import distributed
from vitpe.utils.image_record import ImageRecord


class RunData(ImageDataModule):
    _may_redraw = False
    resumes = False

    def __init__(self, data: DataConfig, augment: AugmentConfig) -> None:
        super().__init__(augment=asdict(replace(augment, patch_drop=0.0)), **asdict(data))

    def restore(self, record: ImageRecord) -> None:
        """Serve the images of a run that resumes, in the order that they had."""
        train, val = self.splits.train, self.splits.val
        assert train is not None and val is not None
        self._splits = replace(
            self.splits, train=as_recorded(train, record.trained), val=as_recorded(val, record.scored)
        )

    def _validated_split(self) -> Split:
        """A run of format 1 that can have no true score goes on validating as it began, and ends without one."""
        try:
            return super()._validated_split()
        except NoScore:
            if not (self.resumes and self.splits.val):
                raise
            return self.splits.val

    def plan(self, model: ViT, resolution: ResolutionConfig, trainer: TrainerConfig, seed: int) -> None:
        """Decode what is kept decoded, and lay out every step."""
        sizes = resolution.training_sizes(model.size, model.patch)
        self._training_sizes = [size for size, _ in sizes]
        self.follow(model)

        def batch_size(pixels: int) -> int:
            return max(round(self.batch_size * (math.prod(self.size) / pixels if resolution.batch_follows else 1)), 1)

        batches, limit = self._train_batches(self._training_sizes), trainer.limit_train_batches
        self.schedule = BatchSchedule(
            len(batches.split),
            [Stage(size, share, batch_size(math.prod(size))) for size, share in sizes],
            seed,
            max_epochs=None if trainer.max_epochs == -1 else trainer.max_epochs,
            max_steps=None if trainer.max_steps == -1 else trainer.max_steps,
            order=resolution.order_in_force,
            parts=distributed.world_size() * trainer.accumulate_grad_batches,
            limit=math.ceil(limit / trainer.accumulate_grad_batches) if isinstance(limit, int) else limit,
            chances=sampling_chances(batches.split, self.config),
        )
        self.train_loader = ScheduledLoader(self.schedule, batches, self.size, seed, *self._shared)
        count = trainer.limit_val_batches
        if isinstance(count, float):
            count = math.ceil(count * math.ceil(len(self.splits.val or ()) / self.batch_size))
        images = count and count * self.batch_size
        self.val_loaders = [self._val_loader(size, images) for size in resolution.validation_sizes(self.size)]

    def train_dataloader(self) -> TrainLoader:
        """Lightning asks again for each epoch, since epochs may differ in their number of batches."""
        assert self.trainer is not None
        self.train_loader.step = self.trainer.global_step
        return self.train_loader

    def teardown(self, stage: str) -> None:
        self.train_loader.close()

    def val_dataloader(self) -> list[EvalLoader]:
        return self.val_loaders


class ScheduledLoader(TrainLoader):
    """This rank's batches, from `step` to the end of its epoch."""

    def __init__(self, schedule: BatchSchedule, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.schedule, self.step = schedule, 0

    def __len__(self) -> int:
        return self.schedule.steps_left_in_epoch(self.step) * self.schedule.parts // distributed.world_size()

    def plans(self) -> Iterator[BatchPlan]:
        return self.schedule.plans(self.step, self._own_parts())

    def later_plans(self) -> Iterator[BatchPlan]:
        schedule = self.schedule
        parts = self._own_parts()
        return (plan for step in schedule.epoch_starts_after(self.step) for plan in schedule.plans(step, parts))

    def _own_parts(self) -> range:
        return range(distributed.rank(), self.schedule.parts, distributed.world_size())
