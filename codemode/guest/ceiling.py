"""The kernel's limit on a worker's memory, with a reserve above it in which to report a MemoryError."""

from _thread import stack_size
from resource import RLIMIT_AS, setrlimit

MIB = 2**20
RESERVE = 16 * MIB


class Ceiling:
    """A `with` block may use the reserve."""

    def __init__(self) -> None:
        self.height = 0

    def fix(self, address_space: int, memory: int) -> None:
        self.height = address_space
        setrlimit(RLIMIT_AS, (address_space, address_space + RESERVE))
        stack_size(min(8, max(1, memory // (128 * MIB))) * MIB)  # stacks count in full, though barely touched

    def __enter__(self) -> None:
        if self.height:
            setrlimit(RLIMIT_AS, (self.height + RESERVE, self.height + RESERVE))

    def __exit__(self, *_: object) -> None:
        if self.height:
            setrlimit(RLIMIT_AS, (self.height, self.height + RESERVE))
