"""The parts of a kernel that do not depend on its tensor-core instructions."""
