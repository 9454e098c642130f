"""`PackedWeight`: low-bit weights, from their checkpoints to the operands of a product."""
