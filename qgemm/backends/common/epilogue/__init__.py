"""The epilogue that every architecture shares: from an accumulator to the outputs."""
