"""One file for each mechanism of confinement."""

from sandbox.backends.base import Backend

LINUX = ("bwrap", "unshare", "landlock")
NAMES = (*LINUX, "sandbox-exec", "unsafe-none")


def create(name: str) -> Backend:
    """An untested backend. Each is imported only when asked for, as most exist on one platform only."""
    match name:
        case "bwrap":
            from sandbox.backends.bwrap import Bubblewrap

            return Bubblewrap()
        case "unshare":
            from sandbox.backends.unshare import Unshare

            return Unshare()
        case "landlock":
            from sandbox.backends.landlock import Landlock

            return Landlock()
        case "sandbox-exec":
            from sandbox.backends.seatbelt import Seatbelt

            return Seatbelt()
        case "unsafe-none":
            from sandbox.backends.unconfined import Unconfined

            return Unconfined()
    raise ValueError(f"unknown backend {name!r}: use auto, {', '.join(NAMES)}")
