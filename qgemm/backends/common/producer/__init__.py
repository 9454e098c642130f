"""The warps that fill the stages."""
