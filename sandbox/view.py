"""Works out all that one command is to see, from its policy, its program and its working directory."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from sandbox import installs, protections, repositories, toolchains
from sandbox.layout import Layout, granted
from sandbox.needs import Needs
from sandbox.policy import Policy
from sandbox.seen import Seen


class View(NamedTuple):
    program: str
    layout: Layout
    variables: dict[str, str]
    """Those that its programs need to find their own files."""


def view(
    name: str, policy: Policy, cwd: str | None, env: Mapping[str, str], needs: Needs, inherit_env: bool
) -> View:
    """The view of the program called `name`. Its `needs` are searched for unless some are given."""
    seen, search_path = Seen(), env.get("PATH") or os.environ.get("PATH") or os.defpath
    layout = granted(seen, policy, needs, cwd)
    is_relative = "/" in name and not os.path.isabs(name)
    here = cwd or (os.getcwd() if is_relative else "/")
    path = installs.locate(name, search_path, here if is_relative else layout.cwd)
    if needs == Needs():
        if policy.system:
            settings = toolchains.settings(os.environ if inherit_env else {}, env)
            needs = toolchains.find(seen, policy, layout, search_path, settings)
        own = installs.discover(seen, path, search_path, policy, layout, layout.cwd or here)
        needs = needs if own == Needs() else needs | own
        layout = granted(seen, policy, needs, cwd)
    variables = dict(needs.env)
    if layout.repository and policy.processes:
        variables["GIT_DISCOVERY_ACROSS_FILESYSTEM"] = "1"  # The working directory is a mount of its own.
    layout = protections.restricted(seen, policy, layout)
    return View(path, repositories.reconciled(seen, layout), variables)
