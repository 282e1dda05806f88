"""torch.compile's private names."""

import torch

never_compiled = torch._compile._disable_dynamo
