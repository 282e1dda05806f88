"""Reading the training state of a checkpoint that Lightning 2 wrote."""

from typing import Any

from torchere.checkpoint_format import loops_in
from torchere.internals.lightning import batches_that_stepped
from torchere.trainer.state import Phase, Progress


def is_lightnings(checkpoint: dict[str, Any]) -> bool:
    return "fit_loop" in loops_in(checkpoint)


def loop_state(checkpoint: dict[str, Any], rank_count: int) -> dict[str, Any]:
    """Its counters, in the form of our own ``"loops"``. It has no random state."""
    progress = _progress_of(checkpoint)
    rank = {"metrics": {}, "metric_objects": {}, "is_exact": True, "position": {"rounds": progress.rounds, "offset": 0}}
    return {"progress": vars(progress), "due_hooks": {}, "ranks": [rank] * rank_count}


def _progress_of(checkpoint: dict[str, Any]) -> Progress:
    """Its ``"epoch"`` means different things by the moment of saving, so this goes by the loop's own counters."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    # Until the epoch's last hooks, the latest update is not yet in this count.
    updates = batches_that_stepped(loop) + (epochs["processed"] < epochs["started"])
    rounds, total = batches["current"]["processed"], batches["total"]["processed"]
    progress = Progress(
        epoch=epochs["started"],
        total_rounds=total,
        validated_at=total,
        global_step=checkpoint["global_step"],
        updates=min(updates, checkpoint["global_step"]),
    )
    if epochs["started"] and not batches["is_last_batch"]:
        progress.epoch, progress.phase, progress.rounds = progress.epoch - 1, Phase.BATCHES, rounds
        progress.stepped_in_epoch = True
    return progress


def scaler_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state: dict[str, Any] = checkpoint.get("MixedPrecision") or checkpoint.get("MixedPrecisionPlugin", {})
    return state
