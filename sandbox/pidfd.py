"""Signals a process through a pidfd."""

import signal


def pidfd_send_signal(pidfd: int, number: int) -> None:
    """As in the `signal` module, which lacks it in builds for old systems, such as conda's."""
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, number)
    else:
        from sandbox.init import linux

        linux.pidfd_send_signal(pidfd, number)
