"""How a caller can avoid each copy."""

from qgemm.frontend.storage import ALIGNMENT, STRICTEST_ALIGNMENT, Copy

_LAYOUT = (
    "store {name} {order}-major, with its address and the stride between its {order}s on "
    "multiples of {alignment} bytes: allocate longer {order}s, and slice them"
)
# By a phrase of the copy's reason. Every other reason is about the layout.
_REMEDIES = {
    "batch dimensions": "order the batch dimensions of {name} as they lie in memory, or merge them",
    "rank is not": "pad the rank of a2 and b2 with zeros",
    "is empty": "skip the call, since {name} is empty",
    "second half": "store {name} column-major, or make each half a multiple of 8 columns",
    "to unpack it": "pad K to a multiple of 128, and pass a compact {name} with K contiguous, "
    f"whose address is a multiple of {STRICTEST_ALIGNMENT} bytes",
    "whole tiles": "pass {name} in the blocked layout, on 16 bytes, with K a multiple of four "
    "blocks and neither gathered nor ragged; or pin tiled_scales=''",
    "aligned bytes along K": "store {name} with K contiguous, in lines that start on 4 bytes",
}
_FOR_REARRANGEMENTS = {
    "spread groups": "use bf16 or fp16 operands with a column-major a and a row-major b, whose "
    "halves, if the epilogue takes them, are multiples of 8 columns",
    "unblock": 'pass plain scales, and leave out scale_layout="blocked"',
}


def remedy(copy: Copy) -> str:
    by_reason = next((text for phrase, text in _REMEDIES.items() if phrase in copy.reason), _LAYOUT)
    order = "column" if copy.order == "col" else "row"
    text = _FOR_REARRANGEMENTS.get(copy.rearrangement, by_reason)
    return text.format(name=copy.name, order=order, alignment=ALIGNMENT)
