"""The exceptions that qgemm raises."""


class Error(Exception):
    """Anything that qgemm refuses or cannot do."""


class SpecError(Error, ValueError):
    """A bad spec, tensor or epilogue."""


class PlanError(Error, ValueError):
    """Pins or a plan that cannot work."""


class DeviceError(Error, RuntimeError):
    """A GPU or a driver that qgemm cannot use."""
