"""The table of probes. Each is harmless and bounded with no sandbox, and aims only at its own canary."""

from codemode.verify.probes import (
    files,
    inheritance,
    limits,
    network,
    openings,
    outputs,
    privileges,
    processes,
    siblings,
)

PROBES = (
    *files.PROBES,
    *outputs.PROBES,
    *network.PROBES,
    *openings.PROBES,
    *inheritance.PROBES,
    *processes.PROBES,
    *siblings.PROBES,
    *privileges.PROBES,
    *limits.PROBES,
)
