"""The errors that the core raises."""


class SetupError(ValueError, RuntimeError):
    """An argument, a model or a checkpoint cannot be used. A Trainer reports it as `MisconfigurationException`.

    It has both bases because torch uses both for these faults, and users' handlers should keep working.
    """


class RanksAbsentError(RuntimeError):
    """Some ranks did not reach a call that needs all of them."""
