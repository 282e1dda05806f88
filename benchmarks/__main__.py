"""``python -m benchmarks [NAME ...]`` prints the tables of docs/benchmarks.md."""

import argparse
import os
import platform
from pathlib import Path

import torch

from benchmarks import data_path, loading, memory, overhead, scale, simulated, speed_up, throughput
from benchmarks.chart import bar_chart

ON_CPU = [
    overhead.long_run,  # First, since it measures this process's memory, to which the others add gigabytes.
    *(speed_up.small_models, speed_up.no_options, speed_up.compile_time, throughput.real_model),
    *(overhead.tiny_step, overhead.own_loop, overhead.validation_step, overhead.short_epochs, overhead.two_ranks),
    *(overhead.import_time, data_path.slow_loading, memory.memory_per_rank, scale.simulated_ranks),
]
SHARDING = [memory.memory_of_large_models, loading.setting_up_and_saving]
ON_GPU = [data_path.slow_copying, throughput.large_models, throughput.launch_bound]


def main() -> None:
    by_name = {
        benchmark.__name__: benchmark for benchmark in [*ON_CPU, *ON_GPU, *SHARDING, simulated.simulated_overlap]
    }
    groups = {"cpu": ON_CPU, "gpu": ON_GPU, "sharding": SHARDING} | {
        name: [benchmark] for name, benchmark in by_name.items()
    }
    parser = argparse.ArgumentParser(description="Measure torchere against its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(groups)}; by default, cpu")
    parser.add_argument("--quick", action="store_true", help="only check that they run; the figures mean nothing")
    parser.add_argument("--chart", type=Path, help="draw the added times into this SVG file")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(groups):
        parser.error(f"no benchmark is called {unknown.pop()!r}; choose from {', '.join(groups)}")

    torch.set_num_threads(1)
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.device_count() else ""
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores{gpu}\n")
    print("| What | Ratio | Target | Medians |\n|---|---|---|---|")
    rows = []
    for name in arguments.names or ["cpu"]:
        for benchmark in groups[name]:
            for row in benchmark(arguments.quick):
                print(f"| {row.name} | | | it runs |" if arguments.quick else row, flush=True)
                rows.append(row)
    if arguments.chart:
        arguments.chart.write_text(bar_chart(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
