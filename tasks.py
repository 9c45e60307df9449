"""Runs a nox session on a machine that has only Python: `python tasks.py SESSION [ARGUMENT ...]`.

With nox installed, `nox -s SESSION -- ARGUMENT ...` does the same.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036 - the one file that an older Python gets to run
        sys.exit("Graftwork needs Python 3.11 or later.")
    root = Path(__file__).resolve().parent
    home = root / ".nox" / "nox"
    scripts = home / ("Scripts" if os.name == "nt" else "bin")
    if not any(scripts.glob("nox*")):
        venv.create(home, with_pip=True)
        subprocess.run([scripts / "python", "-m", "pip", "install", "-q", "nox"], check=True)
    session = ["-s", sys.argv[1], "--", *sys.argv[2:]] if sys.argv[1:] else ["--list"]
    sys.exit(subprocess.run([scripts / "nox", *session], cwd=root).returncode)
