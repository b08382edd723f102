"""Set up .venv in this clone, then run one of its commands. Needs only Python and pip.

python scripts/run.py jslt llc digits
python scripts/run.py pytest
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def install(extra: str) -> None:
    """Install the project with an extra, unless that is done for this pyproject.toml."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    stamp = ENVIRONMENT / f"installed-{extra}-{wanted[:16]}"
    if stamp.exists():
        return
    print(f"Installing jslt with its {extra} extra into {ENVIRONMENT}", file=sys.stderr)
    if not PROGRAMS.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    pip = [PROGRAMS / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if subprocess.call([*pip, "--editable", f".[{extra}]"], cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed: see pip's message above.")
    stamp.touch()


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("jslt needs Python 3.11 or later.")
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    install("examples" if sys.argv[1] in ("jslt", "python") else "dev")
    command = [str(PROGRAMS / sys.argv[1]), *sys.argv[2:]]
    if os.name == "nt":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)  # so that Ctrl-C is the command's to handle
