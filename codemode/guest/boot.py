"""The program that the sandbox starts: `python -I -S boot.py SETTINGS`."""

from __future__ import annotations

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class EditableFinder:
    """Finds packages that are installed in place, without needing to list the checkout around them."""

    def __init__(self, locations: dict[str, str]) -> None:
        self.locations = locations

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self.locations:
            return None
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, self.locations[name])


def main() -> None:
    gc.disable()  # Our own imports make little garbage, and `start` turns this back on.
    # Only this folder is readable, so it becomes a package of its own.
    package = sys.modules["_guest"] = type(sys)("_guest")
    package.__path__ = [os.path.dirname(__file__)]
    settings = __import__("_guest.wire").wire.decode(sys.argv[1])
    sys.path += settings["search_path"]
    if settings["locations"]:
        sys.meta_path.append(EditableFinder(settings["locations"]))
    __import__("_guest.start").start.start(settings)


if __name__ == "__main__":
    main()
