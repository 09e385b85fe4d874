"""Run raybp and every peer on the same work, check that the answers agree, and print the ratios."""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as folder:
    decoding = [HERE.parent / "examples" / "decoding.py", Path(folder) / "decoding.png"]
    for arguments in ([HERE / "loopy.py"], [HERE / "exact.py"], decoding, [HERE / "scaling.py"]):
        print(f"\n{arguments[0].name}", flush=True)
        subprocess.run([sys.executable, *arguments], check=True)
