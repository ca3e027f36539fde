"""Anabranch beside its peers: `python -m benchmarks`. See docs/performance.md."""

import sys
import time
from importlib.util import find_spec
from pathlib import Path

STARTED = time.perf_counter()
ROOT = Path(__file__).parent.parent

# The examples are scripts that import one another by name. They come from the same checkout as the
# library if it has one, so that `PYTHONPATH=other/src` measures that checkout.
sys.path[:0] = [
    str(each / "examples") for each in (Path(find_spec("runtime").origin).parents[2], ROOT)
]
