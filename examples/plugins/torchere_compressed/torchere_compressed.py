"""A training type: ddp that sends its gradients as float16, which halves the traffic.

After ``pip install examples/plugins/torchere_compressed``, ``Trainer(strategy="ddp_fp16")`` finds it.
"""

from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import torchere as pl


class CompressedDDP(pl.strategies.DDPStrategy):
    """ddp, with gradients sent as float16."""

    def __init__(self, **options: Any) -> None:
        super().__init__(ddp_comm_hook=fp16_compress_hook, **options)
