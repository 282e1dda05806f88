"""Import this first. It takes a quarter off the time that each of the tests' many processes needs to start and end.

Python's garbage collector would walk all of torch's objects again and again. It still collects whatever is made later.
"""

import gc

gc.disable()

import torch  # noqa: E402

import torchere  # noqa: E402, F401

torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports torch's compiler.
gc.freeze()
gc.enable()
