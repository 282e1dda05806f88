"""The real torch_xla, on XLA's CPU devices. Their number is fixed for a process, so each count gets one."""

import os
from importlib.util import find_spec

import pytest

import torchere as pl

from jobs import PYTHON, TESTS, run
from reference import trainer


@pytest.mark.xla
@pytest.mark.processes
@pytest.mark.parametrize("devices", [1, 2])
def test_the_cases_of_xla_cases_py(devices):
    if not find_spec("torch_xla"):
        (pytest.fail if os.environ.get("TORCHERE_REQUIRE_XLA") else pytest.skip)("needs torch_xla: make test-xla")
    options = ("-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp=cases")
    run(PYTHON, "-m", "pytest", *options, TESTS / "xla_cases.py", PJRT_DEVICE="CPU", CPU_NUM_DEVICES=str(devices))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "xla"}, 'accelerator="tpu". For the cpu accelerator'),
        ({"precision": "tpu-bf16"}, 'cannot run on the cpu accelerator. Use precision="bf16-mixed"'),
    ],
)
def test_its_plugins_refuse_the_cpu(arguments, message):
    with pytest.raises(pl.ConfigurationError, match=message):
        trainer(**arguments)


@pytest.mark.skipif(bool(find_spec("torch_xla")), reason="torch_xla is installed")
def test_a_missing_torch_xla_is_named():
    with pytest.raises(pl.ConfigurationError, match=r"sees no xla device\. Install torch_xla.*PJRT_DEVICE=CPU"):
        trainer(accelerator="tpu")
