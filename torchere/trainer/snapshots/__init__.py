"""Copying parts of a run's state, and putting them back.

Each part has ``state_dict`` and ``load_state_dict``. Checkpoints hold some of them, and a ``Snapshot`` of them lets
code run without a trace: a sanity check, a dummy batch, an abandoned validation run, a hook that is called again.
"""

from torchere.trainer.snapshots.snapshot import Snapshot, Stateful

__all__ = ["Snapshot", "Stateful"]
