"""The decisions that a user fixes. The planner makes the rest."""

from dataclasses import dataclass, fields
from typing import Any

from qgemm.errors import PlanError
from qgemm.planner.config.kernel import SCHEDULERS, SCHEDULES, SWAPPED, Layout
from qgemm.planner.config.split_k import WAYS
from qgemm.values import python_number, suggestion

TILED_SCALES = ("", "a", "b", "ab")
_CHOICES = {"schedule": SCHEDULES, "scheduler": SCHEDULERS, "tiled_scales": TILED_SCALES}


@dataclass(frozen=True)
class Pins:
    tile: tuple[int, int] | None = None
    cluster: tuple[int, int] | None = None
    stages: int | None = None
    schedule: str | None = None
    scheduler: str | None = None
    split_k: int | str | None = None
    swizzle: int | None = None
    max_sms: int | None = None
    swap_ab: bool | None = None
    cluster_k: int | None = None
    tiled_scales: str | None = None

    @staticmethod
    def parse(pins: dict[str, Any]) -> "Pins":
        names = [field.name for field in fields(Pins)]
        for name in pins:
            if name not in names:
                raise PlanError(
                    f"{name!r} is not a pin (they are {', '.join(names)}){suggestion(name, names)}"
                )
        return Pins(**{n: _checked(n, value) for n, value in pins.items() if value is not None})

    def allow(self, layout: Layout) -> bool:
        """A pinned schedule also fixes the operands' order, unless `swap_ab` is pinned too."""
        if self.schedule is None:
            return self.swap_ab in (None, layout.swap_ab)
        return layout.swap_ab if self.schedule == SWAPPED else layout == self.layout

    @property
    def layout(self) -> Layout:
        return Layout(self.schedule == "pingpong", self.swap_ab or self.schedule == SWAPPED)

    def __post_init__(self) -> None:
        if self.schedule == SWAPPED and self.swap_ab is False:
            raise PlanError(f"schedule={SWAPPED!r} swaps the operands, and swap_ab=False does not")
        if (self.cluster_k or 1) > 1 and self.split_k not in (None, self.cluster_k):
            raise PlanError(
                f"cluster_k={self.cluster_k} splits K in {self.cluster_k}, which contradicts "
                f"split_k={self.split_k!r}"
            )

    def __str__(self) -> str:
        return ", ".join(f"{name}={v!r}" for name, v in vars(self).items() if v is not None)


def _checked(name: str, value: Any) -> Any:
    def positive(number: object) -> bool:
        return type(number) is int and 0 < number < 2**31

    value = python_number(value)
    if name in ("tile", "cluster"):
        if isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1:
            value = tuple(map(python_number, value))
        if not (isinstance(value, tuple) and len(value) == 2 and all(map(positive, value))):
            raise PlanError(f"{name} is {value!r}; it needs two positive integers, (m, n)")
        return value
    if name == "swap_ab":
        if type(value) is not bool:
            raise PlanError(f"{name} is {value!r}; it needs to be True or False")
    elif choices := _CHOICES.get(name):
        if not isinstance(value, str) or value not in choices:
            raise PlanError(f"{name} is {value!r}; it needs to be one of {choices}")
    elif not (positive(value) or (name == "split_k" and isinstance(value, str) and value in WAYS)):
        other = f", or one of {WAYS}" * (name == "split_k")
        raise PlanError(f"{name} is {value!r}; it needs a positive integer{other}")
    return value
