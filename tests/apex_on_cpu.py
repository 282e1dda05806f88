"""Lets the real Apex's pure-Python path run on the CPU, by getting it past its checks for CUDA types."""

import sys
from contextlib import contextmanager

import pytest
import torch

from torchere.plugins import ApexMixedPrecisionPlugin


class ApexAnywhere(ApexMixedPrecisionPlugin):
    def assign_device(self, device):
        pass


@contextmanager
def disguised_as_cuda():
    def asked_by_apex():
        return sys._getframe(2).f_globals["__name__"].startswith("apex.")

    def type_(tensor, *arguments, real=torch.Tensor.type, **options):
        result = real(tensor, *arguments, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and asked_by_apex() else result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "IntTensor", torch.IntTensor)
        patch.setattr(torch.Tensor, "type", type_, raising=False)
        patch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: asked_by_apex()), raising=False)
        yield
