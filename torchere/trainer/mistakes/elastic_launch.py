"""A way to start torchrun in which an elastic job cannot regain a node."""

import os


def cannot_take_new_nodes() -> str | None:
    """Agents that share their store with the workers tell its address only once, so a later agent waits in vain."""
    shares_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if not shares_store or os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") == "0":
        return None
    return (
        "If nodes may join this job later, start torchrun on every node with TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1. "
        "Without that, its agents may wait in vain for a new one, and end the job."
    )
