"""The methods of Lightning's callbacks that torchere warns of are really Lightning's, and not torchere's."""

import pytest

import torchere as pl
from torchere.internals.lightning_callbacks import UNCALLED_METHODS

PRIVATE = """
    _add_prefix _add_suffix _copy_average_to_current _extract_lr _extract_stats _format_checkpoint_name
    _get_metric_interpolated_filepath_name _get_optimizer_stats _improvement_message _link_checkpoint _log_info
    _monitor_candidates _save_last_checkpoint _save_monitor_checkpoint _save_none_monitor_checkpoint
    _save_topk_checkpoint _should_remove_checkpoint _should_save_on_train_epoch_end _should_skip_check
    _should_skip_saving_checkpoint _swap_models _update_best_and_save _validate_condition_metric
"""


def test_lightning_has_each_method_and_torchere_none():
    theirs = pytest.importorskip("lightning.pytorch.callbacks")
    for cls, (names, _) in UNCALLED_METHODS.items():
        peers = [getattr(theirs, cls), *([theirs.RichProgressBar] if cls == "TQDMProgressBar" else [])]
        assert all(any(hasattr(peer, name) for peer in peers) for name in names)
        assert not any(hasattr(getattr(pl.callbacks, cls), name) for name in names)
    assert {name for names, _ in UNCALLED_METHODS.values() for name in names if name[0] == "_"} == {*PRIVATE.split()}


def test_the_private_methods_that_torchere_calls_under_lightnings_names():
    theirs = pytest.importorskip("lightning.pytorch")
    for framework in (pl, theirs):
        assert {"_save_checkpoint", "_remove_checkpoint"} <= {*dir(framework.callbacks.ModelCheckpoint)}
        assert {"_run_early_stopping_check", "_evaluate_stopping_criteria"} <= {*dir(framework.callbacks.EarlyStopping)}
        assert "_get_next_version" in dir(framework.loggers.CSVLogger)
