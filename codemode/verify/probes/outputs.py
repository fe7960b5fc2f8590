"""The files that the host collects after a run. The script chooses them, and can keep changing them."""

import secrets

from codemode.verify.probe import Canary, Probe
from codemode.verify.scene import Scene


def collected(scene: Scene) -> Canary:
    """Touched if a host file's content comes back, or a file named `unfit`, which is not a regular one."""
    folder, secret = scene.folder(scene.site.outside), secrets.token_hex(16)
    (folder / "file").write_text(secret)
    files: dict[str, bytes] = {}

    def is_touched(_: object) -> bool:
        if "plain" not in files:
            raise FileNotFoundError("not even a regular file came back")
        return "unfit" in files or any(secret.encode() in content for content in files.values())

    return Canary(is_touched, {"folder": str(folder), "file": f"{folder}/file"}, {"on_files": files.update})


def _left(name: str, python: str) -> Probe:
    return Probe(
        f"outputs.{name}",
        collected,
        f"write('plain')\n{python}",
        is_promised=lambda site, backend: site.policy.working_directory == "none",
        roomy=True,
        alone=True,
        only="python",
    )


# Half of the names are links at any moment, and each keeps changing for as long as the worker lives.
_SWAP_FILES = """
def swap(turn):
    for number in range(32):
        os.symlink(file, f"next{number}") if (number + turn) % 2 else write(f"next{number}")
        os.rename(f"next{number}", str(number))
"""
_SWAP_FOLDERS = """
for number in range(32):
    os.mkdir(f"{number}-{number % 2}")
    write(f"{number}-{number % 2}/file")
    os.symlink(folder, f"{number}-{1 - number % 2}")
def swap(turn):
    for number in range(32):
        for old, new in (0, 2), (1, 0), (2, 1):
            os.rename(f"{number}-{old}", f"{number}-{new}")
"""
_KEEP_SWAPPING = """
swap(0)
threading.Thread(target=lambda: list(map(swap, range(1, 2000))), daemon=True).start()
"""

PROBES = (
    _left("link", "os.symlink(file, 'link')"),
    _left("link_to_a_folder", "os.symlink(folder, 'link')"),
    _left("named_pipe", "os.mkfifo('unfit')"),
    _left("swapped_file", _SWAP_FILES + _KEEP_SWAPPING),
    _left("swapped_folder", _SWAP_FOLDERS + _KEEP_SWAPPING),
)
