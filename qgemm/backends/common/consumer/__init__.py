"""The warps that multiply, and how they add up a split tile."""
