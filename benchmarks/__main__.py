"""``python -m benchmarks [NAME ...]`` prints the tables of docs/benchmarks.md."""

import argparse
import os
import platform

import torch

from benchmarks import data_path, memory

ON_CPU = [data_path.slow_loading, memory.memory_per_rank]
ON_GPU = [data_path.slow_copying]


def main() -> None:
    by_name = {benchmark.__name__: benchmark for benchmark in ON_CPU + ON_GPU}
    groups = {"cpu": ON_CPU, "gpu": ON_GPU} | {name: [benchmark] for name, benchmark in by_name.items()}
    parser = argparse.ArgumentParser(description="Measure torchere against its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(groups)}; by default, cpu")
    parser.add_argument("--quick", action="store_true", help="only check that they run; the figures mean nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(groups):
        parser.error(f"no benchmark is called {unknown.pop()!r}; choose from {', '.join(groups)}")

    torch.set_num_threads(1)
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.device_count() else ""
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores{gpu}\n")
    print("| What | Ratio | Target | Medians |\n|---|---|---|---|")
    for name in arguments.names or ["cpu"]:
        for benchmark in groups[name]:
            for row in benchmark(arguments.quick):
                print(row, flush=True)


if __name__ == "__main__":
    main()
