"""A time as val_check_interval, on a stand-in clock that each batch moves on."""

from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest

import torchere as pl
from torchere.trainer.loops import validation_schedule

from jobs import on_ranks
from reference import Net, assert_same_weights, loader, plain_loop, trainer


def validated_after(seconds_per_batch, batch_size=4, **arguments):
    class Timed(Net):
        def on_train_batch_end(self, *_):
            clock.now += seconds_per_batch

        def on_validation_start(self):
            clock.now += 1000  # It must not count towards the next interval.
            steps.append(self.global_step)

    steps, clock = [], SimpleNamespace(now=0, monotonic=lambda: clock.now)
    with mock.patch.object(validation_schedule, "time", clock):
        trainer(max_epochs=2, **arguments).fit(model := Timed(), loader(batch_size), loader())
    assert_same_weights(model.net, plain_loop(loader(), epochs=2), 1e-6)
    return steps[1:]  # The first is the sanity check.


@pytest.mark.parametrize("interval", ["00:00:01:00", timedelta(minutes=1), {"seconds": 60}])
def test_the_time_runs_across_epochs(interval):
    assert validated_after(14, val_check_interval=interval) == [5, 10]


def test_at_the_end_of_an_epoch_it_validates_once():
    assert validated_after(20, val_check_interval={"minutes": 1}) == [3, 6, 9, 12]


def test_only_in_epochs_with_validation():
    assert validated_after(14, val_check_interval={"minutes": 1}, check_val_every_n_epoch=2) == [7, 12]


@on_ranks(2)
def test_ranks_whose_clocks_differ_validate_together(world_size):
    ranks = {"strategy": "ddp", "devices": world_size}
    seconds = [1, 14][trainer(**ranks).global_rank]
    assert validated_after(seconds, batch_size=2, val_check_interval={"minutes": 1}, **ranks) == [5, 10]


@pytest.mark.parametrize("interval", ["10 minutes", {"minuets": 1}, timedelta(seconds=-1)])
def test_what_is_no_time(interval):
    with pytest.raises(pl.ConfigurationError, match="val_check_interval="):
        trainer(val_check_interval=interval)
