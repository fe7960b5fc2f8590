"""How each language's guest is launched."""

import json
import os
from collections.abc import Sequence
from typing import Any, Protocol

import codemode.guest
import sandbox
from codemode.runtime.workers.environment import environment
from codemode.runtime.workers.preloads import FULL, WITH_FILES, Modules
from codemode.tools import encoding

_GUEST_FOLDER = os.path.dirname(os.path.realpath(codemode.guest.__file__))
_NAMES = ("python", "python3")  # By these, a subprocess is to find the interpreter that runs the script.


class Guest(Protocol):
    language: str
    needs: sandbox.Needs
    env: dict[str, str]
    layers: tuple[str, ...]
    """The interpreter's own isolation, inside the kernel's."""

    def command(self, socket: int) -> list[str]:
        """A single worker that speaks the protocol on this descriptor."""


class PythonGuest:
    language = "python"
    layers: tuple[str, ...] = ("python -I -S",)

    def __init__(self, policy: sandbox.Policy, interpreter: str | None, packages: Sequence[str]) -> None:
        self._policy = policy
        self._python = sandbox.python(interpreter, packages, all_packages=policy.packages)
        executable = self._python.executable
        names = [os.path.join(os.path.dirname(executable), name) for name in _NAMES if policy.processes]
        aliases = [path for path in names if os.path.realpath(path) == os.path.realpath(executable)]
        self._missing_names = [os.path.basename(path) for path in names if path not in aliases]
        self.needs = self._python.needs | sandbox.Needs(read=(_GUEST_FOLDER, *aliases))
        # Binding every symbol at the start saves each fork from looking up those that it uses first.
        self.env = environment(policy, executable) | {"LD_BIND_NOW": "1"}
        if packages or policy.packages:
            self.env |= {
                **{f"{library}_NUM_THREADS": "1" for library in ("OPENBLAS", "OMP", "MKL", "NUMEXPR")},
                "ARROW_DEFAULT_MEMORY_POOL": "system",
                "MPLBACKEND": "agg",  # for the processes that a script starts
            }

    def command(self, socket: int, modules: Modules = FULL) -> list[str]:
        return self._command({"socket": socket}, modules)

    def server_command(self, fork_server: dict[str, Any], modules: Modules) -> list[str]:
        return self._command({"fork_server": fork_server}, modules)

    def _command(self, role: dict[str, Any], modules: Modules) -> list[str]:
        python = self._python
        has_files = self._policy.scratch and "fork_server" in role
        settings = {
            **role,
            "modules": sorted(WITH_FILES.get(modules, modules) if has_files else modules),
            "preload": python.preload if modules is FULL else (),
            "search_path": python.search_path,
            "locations": python.locations,
            "processes": self._policy.processes,
            "missing_names": self._missing_names,
            "writable": self._policy.writable,
        }
        text = json.dumps(json.loads(encoding.encode(settings)))  # ASCII, since the guest has no locale yet
        return [python.executable, "-I", "-S", "-B", f"{_GUEST_FOLDER}/boot.py", text]
