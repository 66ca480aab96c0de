"""Running a script in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path


def run_python(script, *arguments, **environment):
    """The script's output; it must succeed."""
    result = subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, f"status {result.returncode}\n{result.stderr}"
    return result.stdout
