"""Installs the tree methods that we compare with. PECOS needs an old NumPy, so they get an environment of their own."""

import os
import subprocess
import sys
from pathlib import Path

REQUIREMENTS = ["numpy<2", "scipy<1.14", "scikit-learn", "omikuji==0.5.2", "napkinxc==0.7.2"]
PECOS = "libpecos==1.2.8"


def peer_python() -> Path:
    """The interpreter of `$TOPK_PEERS_VENV`, or else of .venv-peers, which is made on first use."""
    folder = Path(os.environ.get("TOPK_PEERS_VENV") or Path(__file__).resolve().parent.parent / ".venv-peers")
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists():
        print(f"Installing the peers into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *REQUIREMENTS], check=True)
        # Its other dependencies serve only its transformer models.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", PECOS], check=True)
        stamp.touch()
    return python
