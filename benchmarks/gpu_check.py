"""``python -m benchmarks.gpu_check``: every CUDA test, then the GPU table. It needs pytest and installs nothing."""

import argparse
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent


def python(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def main() -> int:
    parser = argparse.ArgumentParser(description="Run every CUDA test and the GPU benchmarks.")
    parser.add_argument("--quick", action="store_true", help="a tiny run on the CPU, which only shows that this works")
    quick = parser.parse_args().quick
    if not quick and not torch.cuda.device_count():
        parser.error(f"{sys.executable} sees no GPU; use a Python whose torch does, or pass --quick")

    def test(path: Path) -> subprocess.CompletedProcess[str]:
        return python("pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda", path)

    files = [path for path in sorted(ROOT.glob("tests/test_*.py")) if "mark.cuda" in path.read_text("utf-8")]
    with ThreadPoolExecutor() as pool:  # Most of the time goes into starting processes.
        results = list(pool.map(test, files))
    results.append(python("benchmarks", "gpu", *["--quick"] * quick))
    for result in results:
        print(result.stdout, flush=True)
    return any(result.returncode not in (0, 5) for result in results)  # 5: a file was skipped for a missing library.


if __name__ == "__main__":
    sys.exit(int(main()))
