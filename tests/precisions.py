"""The check that every training type goes through with every precision."""

import torch

from reference import Net, assert_same_weights, fp16, loader, plain_loop, trainer
from user_plugins import RoundedInputs

# The type that a step computes in, and how far rounding may take the weights when batches are cut differently.
PRECISIONS = {
    "32-true": (torch.float32, 1e-6),
    "64-true": (torch.float64, 1e-12),
    "16-mixed": (torch.float16, 2e-3),
    "bf16-mixed": (torch.bfloat16, 1e-2),
    "16-true": (torch.float16, 5e-3),
    "bf16-true": (torch.bfloat16, 3e-2),
    "user": (torch.bfloat16, 1e-2),
}


class Watched(Net):
    def __init__(self, dtype):
        super().__init__()
        self.expected = dtype
        self.seen = set()

    def forward(self, batch):
        output = super().forward(batch)
        assert output.dtype == self.expected
        self.seen.add(self.trainer.state.stage)
        return output


def check_precision(name, exact, world_size=1, device="cpu", **arguments):
    dtype, tolerance = PRECISIONS[name]
    precision = RoundedInputs() if name == "user" else fp16(device=device) if name == "16-mixed" else name
    model, run = Watched(dtype), trainer(precision=precision, accelerator=device, gradient_clip_val=0.5, **arguments)
    run.fit(model, loader(6 // world_size), loader())
    run.test(model, loader(), verbose=False)
    run.predict(model, loader())
    assert model.seen == {"sanity_check", "train", "validate", "test", "predict"}
    expected = plain_loop(loader(6), clip=0.5, precision="bf16-mixed" if name == "user" else name, device=device)
    assert_same_weights(model.net, expected, 0 if exact else tolerance)
    assert torch.get_default_dtype() == torch.float32
