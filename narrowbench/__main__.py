"""`python -m narrowbench`, or `python CHECKOUT/narrowbench` from any folder."""

import sys
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).absolute().parents[1])

from narrowbench.matrix.cli import app

app(prog_name="narrowbench")
