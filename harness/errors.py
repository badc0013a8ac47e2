"""Every exception that the harness raises on purpose."""


class RoundtripError(Exception):
    """The root of the harness's exceptions. The message is written for a person and needs no traceback."""


class InputError(RoundtripError):
    """Something that the user supplied cannot be used. The command exits with 2."""


class ScenarioError(InputError):
    """A scenario or a config file is invalid."""


class CheckpointError(InputError):
    """A checkpoint is damaged, inconsistent or of a layout that is not understood."""


class HarnessError(RoundtripError):
    """The harness itself could not do its work. The command exits with 3."""


class StateMismatch(RoundtripError, AssertionError):
    """Two states that should be equal are not."""
