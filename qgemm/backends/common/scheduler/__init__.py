"""The tile scheduler: which cluster computes which tile."""
