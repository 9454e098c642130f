"""What a compiled kernel takes of an SM, as `cuobjdump` reads it from the cubin."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from qgemm.errors import Error

_RESERVED_SMEM = 1024  # the driver's own, which the cubin lists with the kernel's


class Resources(NamedTuple):
    registers: int  # of each thread at launch, before the roles trade them
    spill_bytes: int
    smem_bytes: int


def _cuobjdump() -> str:
    packaged = (tool for folder in sys.path for tool in Path(folder).glob("nvidia/*/bin/cuobjdump"))
    tool = next(packaged, None) or shutil.which("cuobjdump")
    if tool is None:
        raise Error(
            "reading a kernel's resources needs cuobjdump: pip install nvidia-cuda-cuobjdump"
        )
    return str(tool)


def read_resources(cubin: bytes, dynamic_smem_bytes: int) -> Resources:
    with tempfile.NamedTemporaryFile(prefix="qgemm-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [_cuobjdump(), "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # A fold kernel may share the cubin; the product is the one with the most registers.
    registers, stack, shared = max(
        tuple(map(int, found))
        for found in re.findall(r"REG:(\d+) STACK:(\d+) SHARED:(\d+)", report)
    )
    return Resources(registers, stack, dynamic_smem_bytes + max(shared - _RESERVED_SMEM, 0))
