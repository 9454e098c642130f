"""The names that profilers show for qgemm's kernels."""

import re
from typing import Any

_MAX_LENGTH = 96


def name_kernel(kernel: Any, name: str) -> None:
    """`name` may hold a user's words, so all but letters and digits become underscores."""
    symbol = "_".join(re.findall("[A-Za-z0-9]+", f"qgemm {name}"))[:_MAX_LENGTH]
    kernel.set_name_prefix(symbol, remove_cutlass_symbol=True, keep_mangled_name=False)
