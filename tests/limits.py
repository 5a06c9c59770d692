"""Running code in another process, under a cap on memory and CPU time."""

import os
import subprocess
import sys
import textwrap

PROGRAM = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({size}, {size}))
resource.setrlimit(resource.RLIMIT_CPU, ({seconds}, {seconds}))
from spkid.errors import SpkidError
try:
{code}
except SpkidError as error:
    print("refused:", error)
"""


def run_with_resource_limits(code, megabytes=400, seconds=10):
    """What the code prints, then `refused: MESSAGE` if it raises SpkidError. Any other end fails the test."""
    body = textwrap.indent(textwrap.dedent(code), "    ")
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM.format(size=megabytes * 2**20, seconds=seconds, code=body)],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},  # each thread reserves memory
        capture_output=True,
        text=True,
        timeout=20 * seconds,
    )
    assert process.returncode == 0, f"status {process.returncode}\n{process.stderr}"
    return process.stdout.strip()
