"""Where checkpoints go for a logger without a folder, and where ``ckpt_path="last"`` finds them."""

import pytest
from scored import Scored, Tracker, files, fit

from torchere.callbacks import ModelCheckpoint
from torchere.loggers import CSVLogger


def run(logger, epochs=1, **arguments):
    return fit(Scored([1] * epochs), ModelCheckpoint(), logger=logger, default_root_dir="runs", **arguments)


@pytest.mark.parametrize(
    ("logger", "folder"),
    [
        (Tracker(), "runs/project/run-7"),
        (Tracker(version=0), "runs/project/version_0"),
        (Tracker(save_dir="elsewhere"), "elsewhere/project/run-7"),
        (Tracker(None, None), "runs"),
        (Tracker(version=None), "runs/project"),
        (Tracker(name=""), "runs/run-7"),
        (Tracker("team/lr [1e-3]: é*", "a::b"), "runs/team/lr [1e-3]: é*/a::b"),
        (Tracker("/../..", "x\0"), "runs/__/__/x_"),
        ([Tracker(), Tracker("other", 1)], "runs/project/run-7"),
    ],
)
def test_the_folder_goes_by_name_and_version_and_is_found_again(logger, folder):
    run(logger)
    assert files() == [f"{folder}/checkpoints/epoch=0-step=2.ckpt"]
    assert run(logger, 2, ckpt_path="last").ckpt_path.endswith("epoch=0-step=2.ckpt")


def test_last_finds_an_earlier_version_and_the_folder_that_earlier_releases_used():
    fit(Scored([1]), ModelCheckpoint("runs/checkpoints"))
    assert run(Tracker(version=0), 2, ckpt_path="last").ckpt_path.endswith("runs/checkpoints/epoch=0-step=2.ckpt")
    assert "project/version_0" in run(Tracker(version=1), 3, ckpt_path="last").ckpt_path


@pytest.mark.parametrize("make", [Tracker, lambda version: CSVLogger("logs", version=version)])
def test_named_versions_do_not_adopt_each_others_weights_in_silence(make):
    run(make(version="fold-0"))
    with pytest.warns(UserWarning, match="nothing of version 'fold-1', and resumes from .*fold-0"):
        run(make(version="fold-1"), 2, ckpt_path="last")
    assert "fold-0" in run(make(version="fold-0"), 2, ckpt_path="last").ckpt_path
