"""Thin helpers over CuTe-DSL: control flow, inline PTX and element types."""
