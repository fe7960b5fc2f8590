"""What the caller or the machine can do wrong. What a command does wrong is a result."""


class PolicyError(ValueError):
    """A policy is malformed, or does not fit the paths it is applied to."""


class SandboxUnavailable(RuntimeError):
    """No backend can enforce the policy here. The message says what to install or change."""


class StartError(OSError):
    """The command's program could not be started."""
