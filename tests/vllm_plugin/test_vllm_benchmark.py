"""benchmarks/serve.py at its smallest."""

import json
import re
import subprocess
import sys
from pathlib import Path

from engines import OPTIONS

ROOT = Path(__file__).parents[2]


def test_the_benchmark_in_bfloat16():
    engine = {name: OPTIONS[name] for name in ("worker_cls", "kv_cache_memory_bytes")}
    command = [sys.executable, ROOT / "benchmarks/serve.py", "--tiny", "--engine", json.dumps(engine)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    served, plain = map(float, re.search(r"\| Log-probability error \| (\S+) \| (\S+) \|", printed).groups())
    assert 0 < served < 2 * plain  # both are bfloat16's rounding, against float32
