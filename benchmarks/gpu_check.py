"""``python -m benchmarks.gpu_check [PART ...]``: the CUDA tests and the GPU benchmarks, for a borrowed GPU.

It needs pytest and Lightning, and installs nothing. Each result is printed as it comes.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
SECONDS_FOR_A_PART = 450

PARTS = {
    "core": ("tests/accelerators/test_cuda.py", "tests/data/test_cuda_data.py"),
    "overlap": ("slow_copying", "launch_bound"),
    "compile": ("tests/trainer/loops/test_compiled_update.py",),
    "ranks": ("tests/strategies/test_cuda_ranks.py",),
    "waits": ("tests/accelerators/test_cuda_waits.py", "tests/strategies/launchers/test_cuda_launchers.py"),
    "models": ("large_models",),
    "rest": (),
}
"""Test files or benchmarks, the most valuable first. The last part is every other file that has a CUDA test."""


def command_for(part: str, quick: bool) -> list[str]:
    names = PARTS[part] or _other_test_files()
    if not names[0].endswith(".py"):
        return ["benchmarks", *names, *["--quick"] * quick]
    return ["pytest", "-v", "--tb=short", "-p", "no:cacheprovider", "-m", "cuda and not simulator", *names]


def _other_test_files() -> tuple[str, ...]:
    """Only those, because collecting the others may need libraries that are missing."""
    named = {name for names in PARTS.values() for name in names}
    tests = sorted({*ROOT.glob("tests/**/test_*.py")} - {*ROOT.glob("tests/simulated_gpu/*")})
    files = (path for path in tests if "mark.cuda" in path.read_text("utf-8"))
    return tuple(name for path in files if (name := path.relative_to(ROOT).as_posix()) not in named)


def run(arguments: list[str], seconds: float) -> str:
    """How it ended. Its output goes straight to ours."""
    variables = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=variables) as process:
        try:
            return "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # On which pytest prints its failures, and ends the ranks it started.
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            return "OUT OF TIME"


def main() -> int:
    parser = argparse.ArgumentParser(description="Run the CUDA tests and the GPU benchmarks.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; by default all, in that order")
    parser.add_argument("--quick", action="store_true", help="a tiny run on the CPU, which only shows that this works")
    parser.add_argument("--seconds", type=float, default=SECONDS_FOR_A_PART, help="after which a part is ended")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}; choose from {', '.join(PARTS)}")
    if not arguments.quick and not torch.cuda.device_count():
        parser.error(f"{sys.executable} sees no GPU; use a Python whose torch does, or pass --quick")

    outcomes = {}
    for part in arguments.parts or PARTS:
        print(f"\n#### {part}", flush=True)
        began = time.monotonic()
        outcomes[part] = run(command_for(part, arguments.quick), arguments.seconds)
        print(f"#### {part}: {outcomes[part]} after {time.monotonic() - began:.0f} s", flush=True)
    print("\n" + ", ".join(f"{part}: {outcome}" for part, outcome in outcomes.items()))
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
