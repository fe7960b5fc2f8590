"""The variables that every worker starts with. Nothing else of the host's environment reaches a script."""

import os
from fnmatch import fnmatch

import sandbox

_PROGRAM_FOLDERS = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def environment(policy: sandbox.Policy, interpreter: str) -> dict[str, str]:
    """The host's time zone, and a PATH that starts with `interpreter`'s folder if there may be processes."""
    env = {"TZ": time_zone(), "LANG": "C.UTF-8"}  # Without that locale, Python turns to its UTF-8 mode.
    if policy.processes:
        granted = (*policy.system, *policy.read, *policy.write)
        hosts = [
            folder
            for folder in os.environ.get("PATH", "").split(os.pathsep)
            if any(fnmatch(f"{folder}/", f"{pattern}/*") for pattern in granted)
        ]
        env["PATH"] = os.pathsep.join(
            dict.fromkeys((os.path.dirname(interpreter), *hosts, *_PROGRAM_FOLDERS))
        )
    return env


def time_zone() -> str:
    """The host's, as a value for TZ, since a sandbox may lack /etc/localtime."""
    zone = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    if not zone.startswith("/"):
        return zone or "UTC"
    if name := os.path.realpath(zone).partition("/zoneinfo/")[2]:
        return name
    try:
        with open(zone, "rb") as file:  # A copy has no name, but ends with the rule that holds today.
            return file.read().splitlines()[-1].decode() or "UTC"
    except (OSError, ValueError, IndexError):
        return "UTC"
