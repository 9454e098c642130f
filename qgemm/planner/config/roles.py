"""The warp roles that the architectures share, and how they divide the register file."""

from collections.abc import Iterable
from functools import lru_cache

from qgemm.errors import PlanError
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.kernel import WARP, Role
from qgemm.planner.config.loads import Routes, StageLoads

BESIDE_ACCUMULATOR = 26  # ptxas starts an accumulator at R24, and reserves two more
COPIERS = ("gatherer", "fetcher")
_REGISTER_FILE = 65_536
_LINES_OF_ONE_COPIER = 160
_FEW_SUMS = 128  # registers: a consumer that holds no more can spare some for the producers

Draft = tuple[str, int, int, str]  # a role's name, warps, registers and duty


def in_order(drafts: Iterable[Draft]) -> tuple[Role, ...]:
    roles: list[Role] = []
    for name, warps, registers, duty in drafts:
        roles.append(Role(name, sum(role.warps for role in roles), warps, registers, duty))
    return tuple(roles)


def launch_registers(roles: Iterable[Role]) -> int:
    return _REGISTER_FILE // (WARP * sum(role.warps for role in roles)) // 8 * 8


def leading_roles(routes: Routes, registers: int, loaders: int = 1) -> list[Draft]:
    """None of them may be warp 0, which the DSL has set up the barriers while they find a tile."""
    loaded = routes.tma
    return [
        ("loader", loaders, registers, f"loads {loaded} by TMA" if loaded else "opens each stage"),
        ("scheduler", 1, registers, "finds the next tile and posts it to the other roles"),
    ]


def helper_role(desc: GemmDesc, routes: Routes, warps: int, registers: int) -> Draft:
    gathers, fetches = routes.gather, routes.copy
    duties = {
        "loads A by index, with cp.async": gathers,
        "loads scales with cp.async": fetches,
        "zeroes the rows that no group owns": any(s.zero_unowned for s in desc.storages),
    }
    name = "gatherer" if gathers else "fetcher" if fetches else "spare"
    return name, warps, registers, "; ".join(d for d, has in duties.items() if has) or "idle"


def dequant_role(routes: Routes, registers: int) -> list[Draft]:
    duty = f"loads {routes.dequant}, and dequantises to 16 bits"
    return [("widener", 4, registers, duty)] if routes.dequant else []


def register_roles(
    desc: GemmDesc, loads: StageLoads, warpgroups: int, held: int, duty: str
) -> tuple[Role, ...]:
    """For consumers that multiply, and hold `held` registers of sums and fragments."""
    registers = _registers(loads.routes, warpgroups, held)
    # A and B each get a loader warp, unless two warps are needed to copy scales.
    both_by_tma = all(load.by == "tma" for load in loads.operands)
    loaders = 2 if both_by_tma and loads.copied_lines <= _LINES_OF_ONE_COPIER else 1
    return _roles(desc, loads.routes, loaders, warpgroups, registers, duty)


@lru_cache(maxsize=256)
def _roles(
    desc: GemmDesc,
    routes: Routes,
    loaders: int,
    warpgroups: int,
    registers: tuple[int, int, int],
    duty: str,
) -> tuple[Role, ...]:
    producer, dequant, consumer = registers
    return in_order(
        [
            helper_role(desc, routes, 3 - loaders, producer),
            *leading_roles(routes, producer, loaders),
            *dequant_role(routes, dequant),
            ("consumer", 4 * warpgroups, consumer, duty),
        ]
    )


def _registers(routes: Routes, warpgroups: int, held: int) -> tuple[int, int, int]:
    """Of a producer, a dequantising and a consumer warpgroup; `setmaxnreg` acts on whole ones."""
    dequantizes, gathers = routes.dequant, routes.gather
    if warpgroups == 3:
        if gathers or dequantizes:
            raise PlanError(
                "gather and dequantising leave too few registers for three consumer warpgroups"
            )
        return 32, 0, 160
    if dequantizes:
        return (56, 104, 176) if gathers else (40, 120, 176)
    if gathers:
        fetches_too = routes.copy and held <= _FEW_SUMS
        return (72, 0, 216) if fetches_too else (56, 0, 224)
    roomy = held + BESIDE_ACCUMULATOR <= 232 or routes.copy
    return (40, 0, 232) if roomy else (24, 0, 240)
