"""Kernels that make one pass over memory, with no tensor cores: any architecture runs them."""
