"""What the user asks of `adapt`."""

from dataclasses import dataclass

from vitpe.errors import UserError, require_range
from vitpe.sizes import Size


@dataclass(frozen=True)
class Goal:
    """A `size`, or a budget from which the search finds one: `within` so many points, or a share of the `compute`."""

    size: Size | None = None
    patch: Size | None = None
    within: float | None = None
    compute: float | None = None
    minutes: float | None = None
    steps: int | None = None
    flip: bool | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require_range("--minutes", self.minutes, 0.01)
        require_range("--steps", self.steps, 1)
        require_range("--within", self.within, 0, 100)
        if self.compute is not None and not 0 < self.compute < 1:
            raise UserError(f"--compute is {self.compute}, but is a share of the native compute, such as 0.33.")
        if self.searches == (self.size is not None):
            raise UserError(
                "Give either --size, or a budget: --within 2 for the cheapest model within 2 points, or --compute 0.33 "
                "for the best at a third of the compute."
            )
        if self.searches and self.patch is not None:
            raise UserError("The search chooses the patch size. Leave --patch out, or give it with --size.")

    @property
    def searches(self) -> bool:
        return self.within is not None or self.compute is not None
