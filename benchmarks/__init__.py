"""Anabranch beside its peers: `python -m benchmarks`. See docs/performance.md."""

import sys
import time
from pathlib import Path

STARTED = time.perf_counter()
ROOT = Path(__file__).parent.parent

# The examples are scripts that import one another by name.
sys.path.insert(0, str(ROOT / "examples"))
