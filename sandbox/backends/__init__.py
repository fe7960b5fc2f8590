"""One file for each mechanism of confinement."""

import sys

from sandbox.backends.base import Backend

_BY_PLATFORM = {"linux": ("bwrap", "unshare", "landlock"), "darwin": ("sandbox-exec",)}
CONFINING = tuple(name for names in _BY_PLATFORM.values() for name in names)
NATIVE = _BY_PLATFORM.get(sys.platform, ())
"""Those of this platform, in the order that `auto` tries them."""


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
    raise ValueError(f"unknown backend {name!r}: use auto, {', '.join(CONFINING)}, unsafe-none")
