"""Hosts as Ray actors, each with a warm pool."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from codemode.service.batch.host import PATIENCE_SECONDS, Host, HostLost, RemoteHost, Share, Work, shares
from codemode.service.batch.lines import Line, Report
from codemode.tools.extras import require

ray = require("ray", extra="ray")


@contextmanager
def actors(
    address: str, work: Work, workers: int | None, processes: int | None
) -> Iterator[list[Callable[[], Host]]]:
    """Enough to fill the nodes that the cluster has now. A connection that the caller made is kept."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            ray.init(address=address, logging_level="error", log_to_driver=False)
            stack.callback(ray.shutdown)
        sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        parts = [
            part for cores in sizes if cores for part in shares(cores, workers, processes, work.runs_per_core)
        ]
        if not parts:
            raise ValueError(f"the Ray cluster at {address} has no CPUs; add a worker node")
        actor_class = ray.remote(_Actor)
        yield [partial(_ActorHost, actor_class, work, part) for part in sorted(parts, reverse=True)]


class _Actor:
    def start(self, work: Work, workers: int) -> bool:
        # Not in `__init__`, where Ray would report a bad option as the actor's death.
        self._host = RemoteHost(work, workers)
        return self._host.is_ready()

    def exchange(self, lines: list[Line]) -> list[Report]:
        return self._host.exchange(lines)


class _ActorHost:
    def __init__(self, actor_class: Any, work: Work, share: Share) -> None:
        self.workers = share.workers
        self._actor = actor_class.options(num_cpus=share.cores).remote()
        self._started = self._actor.start.remote(work, share.workers)

    def is_ready(self) -> bool:
        """It may wait for ever for CPUs that are taken or gone, while the others do the work."""
        return bool(ray.wait([self._started], timeout=PATIENCE_SECONDS)[0] and _get(self._started))

    def exchange(self, lines: list[Line]) -> list[Report]:
        return _get(self._actor.exchange.remote(lines))  # type: ignore[no-any-return]

    def close(self) -> None:
        ray.kill(self._actor)


def _get(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise HostLost(str(error)) from error
