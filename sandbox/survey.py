"""Describes the Python that runs it: its standard library, and the files of some installed packages.

Other interpreters run this file as a script, so it stands alone. It imports none of the packages.
"""

import glob
import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
import tomllib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

_NOT_LIBRARIES = {"tests", "test", "docs", "examples", "benchmarks"}
_SITE_NAMES = ("site-packages", "dist-packages")
# This library's own packages hold nothing of the caller's, and are much cheaper to grant whole.
_OURS = [
    f"{os.path.dirname(os.path.dirname(os.path.realpath(__file__)))}/{n}" for n in ("sandbox", "codemode")
]


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _name(info: str) -> str:
    """A distribution's name, from that of its metadata folder."""
    return _canonical(os.path.basename(info).rpartition(".")[0].partition("-")[0])


def _read(*parts: str) -> str:
    try:
        with open(os.path.join(*parts), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


class Distribution:
    """An installed distribution. importlib.metadata takes seconds to map a large environment."""

    def __init__(self, folder: str, info: str) -> None:
        self.folder, self.info = folder, os.path.join(folder, info)

    @cached_property
    def entries(self) -> set[str]:
        """What it put directly in its site folder."""
        names = set(re.findall(r"^[^/,\n]+", _read(self.info, "RECORD"), re.MULTILINE))
        return names - {".", "..", "__pycache__"}

    @cached_property
    def editable(self) -> bool:
        return bool(re.search(r'"editable":\s*true', _read(self.info, "direct_url.json")))

    @cached_property
    def modules(self) -> set[str]:
        names = set(_read(self.info, "top_level.txt").split())
        if not names and self.editable:
            for entry in self.entries:
                for line in _read(self.folder, entry).splitlines() if entry.endswith(".pth") else ():
                    if os.path.isdir(line):
                        names |= {n for n in os.listdir(line) if os.path.isfile(f"{line}/{n}/__init__.py")}
            if _places(own := _name(self.info))[0]:  # a lone module, or a package that an import hook finds
                names.add(own)
        names |= {e.partition(".")[0] for e in self.entries if "." not in e or e.endswith((".py", ".so"))}
        return {name for name in names - _NOT_LIBRARIES if name.isidentifier()}

    def requirements(self, extra: str) -> Iterator[tuple[str, str]]:
        """Names with extras. Other markers are not evaluated: only what is installed gets granted."""
        pattern = r"^Requires-Dist: *([\w.-]+) *(?:\[(.*?)\])?(.*)"
        for name, extras, rest in re.findall(pattern, _read(self.info, "METADATA"), re.MULTILINE):
            if extra in (re.findall(r"extra *== *['\"](.*?)['\"]", rest) or [""]):
                yield from ((_canonical(name), each.strip()) for each in {"", *extras.split(",")})
        egg_requirements = "\n" + _read(self.info, "requires.txt")
        for name in re.findall(r"\n([\w.-]+)", egg_requirements.partition("\n[")[0]):
            yield _canonical(name), ""


def _places(module: str) -> tuple[str | None, list[str]]:
    """A top-level module's file, and the paths that hold it. A namespace package has no file."""
    try:
        spec = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return None, []
    origin = spec.origin if spec.has_location else None
    return origin, list(spec.submodule_search_locations or filter(None, [origin]))


def _site_folders() -> list[str]:
    known = {*site.getsitepackages(), site.getusersitepackages()}
    paths = dict.fromkeys(map(os.path.abspath, sys.path))
    return [p for p in paths if (p in known or p.endswith(_SITE_NAMES)) and os.path.isdir(p)]


def _installed(folders: list[str]) -> dict[str, Distribution]:
    found: dict[str, Distribution] = {}
    for folder in folders:
        for entry in sorted(os.listdir(folder)):
            if entry.endswith((".dist-info", ".egg-info")):
                found.setdefault(_name(entry), Distribution(folder, entry))
    return found


def _is_checkout(path: str, folders: list[str]) -> bool:
    """Whether `path` is a package's folder that no installer filled, and so may hold the caller's files."""
    real = os.path.realpath(path)
    parent, name = os.path.split(real)
    if not os.path.isdir(real) or real in _OURS:
        return False
    if parent.endswith(_SITE_NAMES) or parent in map(os.path.realpath, folders):
        return False
    # `pip install --target` leaves its record beside the package.
    records = glob.glob("*.dist-info", root_dir=parent)
    return not any(name in Distribution(parent, info).entries for info in records)


def _declared_data(package: str) -> list[str]:
    """The files in a checked-out package that its project's `pyproject.toml` names as package data."""
    package = os.path.realpath(package)
    parent, top = os.path.split(package)
    text = _read(parent, "pyproject.toml") or _read(os.path.dirname(parent), "pyproject.toml")  # flat, or src
    try:
        declared = tomllib.loads(text)["tool"]["setuptools"]["package-data"]
        found = [
            path
            for name, patterns in declared.items()
            if name.partition(".")[0] in (top, "*") and isinstance(patterns, list)
            for pattern in patterns
            for path in glob.glob(
                os.path.join(glob.escape(package), *name.split(".")[1:], pattern), recursive=True
            )
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
    # No pattern reaches a dot file, or leaves the package by a link or by "..".
    inside = [path for path in found if path.startswith(f"{package}/") and os.path.realpath(path) == path]
    return [path for path in inside if "/." not in path.removeprefix(package) and os.path.isfile(path)]


def _identify(name: str, installed: dict[str, Distribution]) -> tuple[list[str], list[str]]:
    """The modules to preload for an import or distribution name, and the distributions that hold them."""
    key, top = _canonical(name), name.partition(".")[0]
    if top in sys.stdlib_module_names:
        return [name], []
    if key in installed and top in installed[key].modules:
        return [name], [_canonical(name)]
    if key in installed:
        public = sorted(module for module in installed[key].modules if not module.startswith("_"))
        return [module for module in public if module.lower() == key] or public, [key]
    if top.isidentifier() and _places(top)[1]:
        return [name], [key for key, each in installed.items() if top in each.modules]
    raise LookupError(name)


def survey(packages: list[str], all_packages: bool) -> dict[str, Any]:
    folders = _site_folders() if packages or all_packages else []
    installed = _installed(folders)
    preload, pending = [], list[tuple[str, str]]()
    for name in packages:
        try:
            names, holders = _identify(name, installed)
        except LookupError:
            return {"missing": name}
        preload += names
        pending += [(holder, "") for holder in holders]
    required = set()
    while pending:
        if (item := pending.pop()) not in required and item[0] in installed:
            required.add(item)
            pending += installed[item[0]].requirements(item[1])
    chosen = [installed[name] for name, _ in required]
    infos = {each.info for each in chosen}
    read = {f"{each.folder}/{e}" for each in chosen for e in each.entries if not e.endswith(".pth")}
    if all_packages:
        chosen += [each for each in installed.values() if each.editable]
    modules = {name.partition(".")[0] for name in preload}.union(*(each.modules for each in chosen))
    locations = {}
    for module in sorted(modules - sys.stdlib_module_names):
        origin, places = _places(module)
        if origin is None:  # any folder of that name, anywhere on the path, joins a namespace package
            places = [place for place in places if os.path.dirname(place) in folders]
        elif os.path.dirname(places[0]) not in folders:
            locations[module] = os.path.abspath(origin)
        read.update(map(os.path.abspath, places))
    code = {path for path in read - infos if _is_checkout(path, folders)}
    read = (read - code).union(infos, *map(_declared_data, code))
    return {
        "version": sys.version_info[:3],
        "stdlib": os.path.dirname(os.__file__),
        "prefix": sys.base_prefix,
        "time_zones": (sysconfig.get_config_var("TZPATH") or "").split(os.pathsep),
        "search_path": folders,
        "read": sorted(read),
        "code": sorted(code),
        "locations": locations,
        "preload": list(dict.fromkeys(preload)),
    }


if __name__ == "__main__":
    print("\n" + json.dumps({"executable": sys.executable, **survey(*json.loads(sys.argv[1]))}))
