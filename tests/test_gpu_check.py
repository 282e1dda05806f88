"""``make gpu-check`` leaves out no CUDA test and no GPU benchmark, and keeps to its time."""

import pytest

from benchmarks import gpu_check

from jobs import TESTS


def test_each_file_with_a_cuda_test_is_in_one_part():
    names = [name for part in gpu_check.PARTS for name in gpu_check.command_for(part, False) if name.endswith(".py")]
    marker = "mark." + "cuda"
    files = [path for path in TESTS.rglob("test_*.py") if path.parent.name != "simulated_gpu"]
    expected = [str(path.relative_to(TESTS.parent)) for path in files if marker in path.read_text("utf-8")]
    assert sorted(names) == sorted(expected)


@pytest.mark.processes
def test_a_part_is_ended_when_its_time_is_up(capfd):
    assert gpu_check.run(["timeit", "-n1", "-s", "import time; print('begun')", "time.sleep(600)"], 3) == "OUT OF TIME"
    assert "begun" in capfd.readouterr().out
    assert (gpu_check.run(["platform"], 60), gpu_check.run(["no_such_module"], 60)) == ("passed", "FAILED")
