"""Kernels against the reference: the selftest and the stress tools."""
