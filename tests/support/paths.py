import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
"""An environment in which the tools of this Python installation are on the PATH."""


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


NO_REFERENCE = ROOT / "tests/doubles/no_reference"
"""With this on `PYTHONPATH`, the command `specmgr` compares a model with no reference."""
NO_TRITON = ROOT / "tests/doubles/no_triton"
"""With this on `PYTHONPATH`, Triton cannot be imported."""
