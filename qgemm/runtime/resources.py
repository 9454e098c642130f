"""What NVIDIA's tools read from a cubin: what its kernel takes of an SM, and its machine code."""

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

    def describe(self) -> str:
        return (
            f"{self.registers} registers a thread at launch, {self.spill_bytes} bytes of spills, "
            f"{self.smem_bytes:,} bytes of shared memory"
        )


def _inspect(cubin: bytes, name: str, *options: str) -> str:
    packaged = (tool for folder in sys.path for tool in Path(folder).glob(f"nvidia/*/bin/{name}"))
    tool = next(packaged, None) or shutil.which(name)
    if tool is None:
        raise Error(f"reading a compiled kernel needs {name}: pip install nvidia-cuda-{name}")
    with tempfile.NamedTemporaryFile(prefix="qgemm-", suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run([tool, *options, file.name], capture_output=True, text=True)
    if done.returncode:
        raise Error(f"{tool} could not read the kernel: {done.stderr.strip()}")
    return done.stdout


def read_sass(cubin: bytes) -> str:
    return _inspect(cubin, "nvdisasm", "--print-code")


def read_resources(cubin: bytes, dynamic_smem_bytes: int) -> Resources:
    report = _inspect(cubin, "cuobjdump", "--dump-resource-usage")
    kernels = re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)", report)
    main = next(found for name, *found in kernels if not name.startswith("qgemm_finalize"))
    registers, stack, shared = map(int, main)
    return Resources(registers, stack, dynamic_smem_bytes + max(shared - _RESERVED_SMEM, 0))
