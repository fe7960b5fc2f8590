"""Finds the backends that work here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from sandbox import backends, trial
from sandbox.backends.base import Backend
from sandbox.errors import PolicyError, SandboxUnavailable
from sandbox.layout import Layout
from sandbox.needs import Needs
from sandbox.plan import Plan
from sandbox.policy import Policy, StrPath


@dataclass(frozen=True)
class Detection:
    """Whether the backend called `name` is `usable` here, and if not, the `reason`.

    `enforces` lists the kernel's mechanisms that it uses, and `caveats` what it does differently from others.
    """

    name: str
    usable: bool
    reason: str | None
    """Why it is not usable, and what to change."""
    enforces: tuple[str, ...]
    caveats: tuple[str, ...]


def detect(policy: StrPath | Policy = "read-only") -> list[Detection]:
    """Each backend, in the order that `auto` tries them, and whether it can enforce `policy` here.

    That includes the paths which the policy hides or protects, in the working directory too.
    """
    from sandbox.view import view

    policy, layout, found = Policy.load(policy), None, []
    # A policy that does not fit this folder is no backend's fault, and may fit another.
    with suppress(PolicyError, OSError):
        layout = view("/bin/sh", policy, None, {}, Needs(), True).layout if backends.NATIVE else None
    for name in backends.CONFINING:
        try:
            backend = _fitting(name, policy, layout)
            found.append(Detection(name, True, None, backend.layers, backend.caveats))
        except SandboxUnavailable as error:
            found.append(Detection(name, False, str(error), (), ()))
    return found


def select(backend: str | Backend = "auto", policy: StrPath | Policy = "strict") -> Backend:
    """The `backend` of this name, or for "auto" the first that can enforce `policy`.

    Raises SandboxUnavailable, with remedies, if there is none.
    """
    return choose(backend, Policy.load(policy), None)


@contextmanager
def selecting(backend: str = "auto", policy: StrPath | Policy = "strict") -> Iterator[None]:
    """Makes the trial run that `select` needs for `backend` and `policy`, while the block does other work.

    A failure is reported later, by `select`.
    """
    with ExitStack() as stack:
        for name in backends.NATIVE if backend == "auto" else {backend} & {*backends.NATIVE}:
            with suppress(SandboxUnavailable):
                stack.enter_context(trial.under_way(backends.create(name), Plan.of(Policy.load(policy))))
                break
        yield


def choose(backend: str | Backend, policy: Policy, layout: Layout | None) -> Backend:
    require_platform()
    failures = []
    for each in backends.NATIVE if backend == "auto" else (backend,):
        try:
            return _fitting(each, policy, layout)
        except SandboxUnavailable as error:
            failures.append(f"\n  {getattr(each, 'name', each)}: {error}")
    raise SandboxUnavailable(f"no sandbox can enforce policy {policy.name!r} here:{''.join(failures)}")


def _fitting(wanted: str | Backend, policy: Policy, layout: Layout | None) -> Backend:
    """Raises SandboxUnavailable unless that backend works here, and can enforce `policy` and `layout`."""
    backend, plan = wanted if isinstance(wanted, Backend) else _tested(wanted, policy), Plan.of(policy)
    if plan.hosts and backend.layers and "loopback" not in backend.openings(plan):
        raise SandboxUnavailable(
            "an allow list of hosts needs a network namespace, so that the proxy is the only way out: "
            "use the bwrap or unshare backend"
        )
    if layout:
        backend.check(layout)
    return backend


def require_platform() -> None:
    if not backends.NATIVE:
        raise SandboxUnavailable(
            "sandboxes need Linux or macOS: on Windows, install and run this inside WSL2"
        )


def _tested(name: str, policy: Policy) -> Backend:
    require_platform()
    if name in backends.CONFINING and name not in backends.NATIVE:
        raise SandboxUnavailable(f"it exists only on {'macOS' if name == 'sandbox-exec' else 'Linux'}")
    backend = backends.create(name)
    return backend if name == "unsafe-none" else trial.proven(backend, Plan.of(policy))
