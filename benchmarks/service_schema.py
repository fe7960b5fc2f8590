"""Has schemathesis try `codemode serve` with requests made from its OpenAPI document.

    pip install schemathesis
    python benchmarks/service_schema.py [--max-examples 100]

It fails on a status of 500 or more, and on a reply that the document does not describe.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from service import serving

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def main() -> int:
    with (
        serving("--policy", "data", "--timeout", "2") as (_, url, header),
        tempfile.TemporaryDirectory() as cwd,
    ):
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
        return subprocess.call([*command, "--header", header, "--checks", CHECKS, *sys.argv[1:]], cwd=cwd)


if __name__ == "__main__":
    sys.exit(main())
