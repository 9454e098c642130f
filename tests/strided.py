"""Row-major matrices for a batch of (2, 3), from a function that makes a contiguous tensor."""

TRANSPOSED_SOURCES = {
    "whole": lambda make: make(128, 256),
    "edges": lambda make: make(137, 160)[:, :144],
    "odd": lambda make: make(131, 133),
    "offset": lambda make: make(70, 160)[:, 1:145],
    "strided": lambda make: make(70, 90)[:, ::2],
    "batches": lambda make: make(2, 3, 40, 48),
    "permuted": lambda make: make(3, 40, 2, 48).permute(2, 0, 1, 3),
    "expanded": lambda make: make(2, 1, 40, 48).expand(2, 3, 40, 48),
    "broadcast": lambda make: make(3, 40, 48),
}
