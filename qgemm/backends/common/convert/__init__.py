"""Quantising and dequantising in registers."""
