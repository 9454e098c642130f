"""The warp roles that the architectures share, and how they divide the register file."""

from collections.abc import Iterable

from qgemm.errors import PlanError
from qgemm.lowering.problem import GemmDesc
from qgemm.planner.config.kernel import WARP, Role
from qgemm.planner.config.loads import StageLoads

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


def leading_roles(loads: StageLoads, registers: int, loaders: int = 1) -> list[Draft]:
    loaded = " and ".join(loads.names("tma"))
    return [
        ("loader", loaders, registers, f"loads {loaded} by TMA" if loaded else "opens each stage"),
        ("scheduler", 1, registers, "finds the next tile and posts it to the other roles"),
    ]


def helper_role(desc: GemmDesc, loads: StageLoads, warps: int, registers: int) -> Draft:
    gathers, fetches = loads.names("gather"), loads.names("copy")
    duties = {
        "loads A by index, with cp.async": gathers,
        "loads scales with cp.async": fetches,
        "zeroes the rows that no group owns": any(s.zero_unowned for s in desc.storages),
    }
    name = "gatherer" if gathers else "fetcher" if fetches else "spare"
    return name, warps, registers, "; ".join(d for d, has in duties.items() if has) or "idle"


def dequant_role(loads: StageLoads, registers: int) -> list[Draft]:
    dequantized = " and ".join(loads.names("dequant"))
    return [("widener", 4, registers, f"loads {dequantized}, and dequantises to 16 bits")] * bool(
        dequantized
    )


def register_roles(
    desc: GemmDesc, loads: StageLoads, warpgroups: int, held: int, duty: str
) -> tuple[Role, ...]:
    """For consumers that multiply, and hold `held` registers of sums and fragments."""
    producer, dequant, consumer = _registers(loads, warpgroups, held)
    # A and B each get a loader warp, unless two warps are needed to copy scales.
    both_by_tma = all(load.by == "tma" for load in loads.operands)
    loaders = 2 if both_by_tma and loads.copied_lines <= _LINES_OF_ONE_COPIER else 1
    return in_order(
        [
            *leading_roles(loads, producer, loaders),
            helper_role(desc, loads, 3 - loaders, producer),
            *dequant_role(loads, dequant),
            ("consumer", 4 * warpgroups, consumer, duty),
        ]
    )


def _registers(loads: StageLoads, warpgroups: int, held: int) -> tuple[int, int, int]:
    """Of a producer, a dequantising and a consumer warpgroup; `setmaxnreg` acts on whole ones."""
    dequantizes, gathers = loads.names("dequant"), loads.names("gather")
    if warpgroups == 3:
        if gathers or dequantizes:
            raise PlanError(
                "gather and dequantising leave too few registers for three consumer warpgroups"
            )
        return 32, 0, 160
    if dequantizes:
        return (56, 104, 176) if gathers else (40, 120, 176)
    if gathers:
        fetches_too = loads.names("copy") and held <= _FEW_SUMS
        return (72, 0, 216) if fetches_too else (56, 0, 224)
    roomy = held + BESIDE_ACCUMULATOR <= 232 or loads.names("copy")
    return (40, 0, 232) if roomy else (24, 0, 240)
