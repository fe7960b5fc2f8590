"""The program that the judge's sandboxes start: `python -S boot.py SETTINGS`."""

import json
import sys


def main() -> None:
    settings = json.loads(sys.argv[1])
    # Only these folders of the product are readable, so each becomes a package of its own.
    for name, folder in settings["packages"].items():
        package = sys.modules[name] = type(sys)(name)
        package.__path__ = [folder]
    sys.path += settings["search_path"]
    if settings["locations"]:
        sys.meta_path.append(__import__("_guest.boot").boot.EditableFinder(settings["locations"]))
    __import__("_judge.start").start.start(settings)


if __name__ == "__main__":
    main()
