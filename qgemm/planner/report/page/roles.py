"""The warp roles as lanes, crossed by the pipelines of barriers that join them."""

from typing import NamedTuple

from qgemm.planner.config.kernel import PipelineConfig, Role
from qgemm.planner.plan import Plan

_WIDTH, _LEGEND_WIDTH, _HEAD_HEIGHT, _ROW_HEIGHT = 900, 220, 66, 46


class Lane(NamedTuple):
    role: Role
    warps: str
    x: float


class Crossing(NamedTuple):
    pipeline: PipelineConfig
    y: float
    producers: list[float]  # the lanes' x
    consumers: list[float]


class Lanes(NamedTuple):
    lanes: list[Lane]
    crossings: list[Crossing]
    pitch: float
    height: float


def _warps(role: Role) -> str:
    last = role.first_warp + role.warps - 1
    return f"warps {role.first_warp}-{last}" if role.warps > 1 else f"warp {last}"


def lanes(plan: Plan) -> Lanes:
    pitch = (_WIDTH - _LEGEND_WIDTH) / len(plan.roles)
    placed = [
        Lane(role, _warps(role), _LEGEND_WIDTH + (i + 0.5) * pitch)
        for i, role in enumerate(plan.roles)
    ]
    crossings = [
        Crossing(
            pipeline,
            _HEAD_HEIGHT + (i + 0.6) * _ROW_HEIGHT,
            [lane.x for lane in placed if lane.role.name in pipeline.producers],
            [lane.x for lane in placed if lane.role.name in pipeline.consumers],
        )
        for i, pipeline in enumerate(plan.config.pipelines)
    ]
    return Lanes(placed, crossings, pitch, _HEAD_HEIGHT + (len(crossings) + 0.2) * _ROW_HEIGHT)
