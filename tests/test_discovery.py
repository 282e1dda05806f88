"""Plugins of installed packages, and the command that lists and checks them."""

import sys
from pathlib import Path

import pytest

import torchere as pl
from torchere.cli import main
from torchere.testing.promises import PROMISES

from jobs import PYTHON, run
from reference import Net, loader, trainer


@pytest.fixture
def installed(registry, monkeypatch):
    """Two packages, laid out as pip leaves them. CI also installs the example package with pip."""
    modules = {
        "good": 'import torchere\nclass Mine(torchere.PrecisionPlugin):\n    """My own format."""',
        "broken": "import a_missing_library",
    }
    for name, source in modules.items():
        Path(f"{name}_plugin.py").write_text(source)
        (folder := Path(f"torchere_{name}-1.0.dist-info")).mkdir()
        (folder / "METADATA").write_text(f"Name: torchere-{name}\nVersion: 1.0\n")
        (folder / "entry_points.txt").write_text(f"[torchere.plugins]\n{name} = {name}_plugin:Mine\n")
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("good_plugin", None)


def test_a_plugin_is_imported_only_when_its_name_is_asked_for(installed):
    trainer().fit(Net(), loader())
    with pytest.raises(pl.ConfigurationError, match="Did you mean 'good'"):
        trainer(precision="god")
    assert "good" in pl.StrategyRegistry and "good_plugin" not in sys.modules
    assert type(trainer(precision="good").precision_plugin).__name__ == "Mine"


def test_a_broken_plugin_names_its_package_and_harms_no_other(installed, capsys):
    with pytest.raises(pl.ConfigurationError, match=r"torchere-broken offers 'broken'.*a_missing_library"):
        trainer(strategy="broken")
    assert main(["list"]) == 0
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in capsys.readouterr().out.splitlines()}
    assert rows["good"] == "precision yes My own format" and rows["broken"].startswith(
        "? no The package torchere-broken"
    )
    assert rows["16"] == "precision yes the same as 16-mixed" and rows["fsdp"].startswith("strategy yes")
    assert rows["mps"].startswith("accelerator no" if sys.platform == "linux" else "accelerator")
    assert set(rows) == {"name", *pl.StrategyRegistry.names()}


def test_check_says_what_holds_and_what_does_not(registry, capsys):
    assert main(["check", "--accelerator", "cpu", "--strategy", "dp", "--precision", "bf16", "--devices", "2"]) == 0
    assert capsys.readouterr().out.count(" ok\n") == len(PROMISES)
    assert main(["check", "--accelerator", "cpu", "--precision", "bf16", "--tolerance", "1e-9"]) == 1
    assert "weights       FAILED. The weights and a plain loop's differ by" in capsys.readouterr().out
    assert main(["check", "--strategy", "dpp"]) == 2
    assert "torchere: Unknown strategy 'dpp'" in capsys.readouterr().err


@pytest.mark.processes
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_check_starts_its_own_ranks(strategy):
    output = run(PYTHON, "-m", "torchere", "check", "--accelerator=cpu", f"--strategy={strategy}", "--devices=2").output
    assert output.count("Cluster: LocalEnvironment, 2 ranks on 1 node\n") == 1 and output.count(" ok\n") == len(
        PROMISES
    ), output
