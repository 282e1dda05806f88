"""What a backend of ``torch.compile`` needs of dynamo and Inductor. Importing this takes seconds."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from traceback import FrameSummary
from typing import Any

import torch
import torch._dynamo
import torch._inductor.cpp_builder
import torch._inductor.exc
from torch import Tensor, fx
from torch._dynamo import exc
from torch._dynamo.symbolic_convert import InstructionTranslator

Backend = Callable[[fx.GraphModule, list[Any]], Any]

COMPILE_ERRORS = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
"""What a call of a function with ``fullgraph=True`` raises, before any of it has run."""


def inductor(options: dict[str, Any]) -> Backend:
    return torch._TorchCompileInductorWrapper(None, options, None)


def backend_named(backend: str | Callable[..., Any], options: dict[str, Any] | None) -> Backend:
    return partial(torch._dynamo.lookup_backend(backend), **{"options": options} if options else {})


def finds_cpp_compiler() -> bool:
    try:
        torch._inductor.cpp_builder.get_cpp_compiler()
    except torch._inductor.exc.InvalidCxxCompiler:
        return False
    return True


def numpy_keeps_its_generator() -> AbstractContextManager[Any]:
    """By default, compiled code draws ``numpy.random``'s numbers from torch's generator."""
    return torch._dynamo.config.patch(use_numpy_random_stream=True)  # type: ignore[no-any-return]


# For a backend


def example_of(node: fx.Node) -> Any:
    """The value that the node had while dynamo traced. A tensor has no data, but it has its autograd graph."""
    return node.meta.get("example_value")


def is_changed_by_traced_code(thing: object) -> bool:
    """Whether the code being compiled assigns to this object, list or dict. Dynamo does that after the graph."""
    effects = InstructionTranslator.current_tx().output.side_effects
    return thing in effects and effects.is_modified(effects[thing])


def keep_in_place(node: fx.Node) -> fx.Node:
    """Say that this input stays at its address, without which a CUDA graph may not change it.

    The public ``mark_static_address`` would leave an attribute on the tensor, and so in checkpoints.
    """
    if node.op == "placeholder":
        node.meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")
    return node


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    """With one kernel for all."""
    copies = [torch.empty_like(tensor) for tensor in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies


# Errors


def cause_of(error: Exception) -> Exception:
    """What the backend raised, if that is why compiling failed."""
    return error.inner_exception if isinstance(error, exc.BackendCompilerFailed) else error


def is_recompile_limit(error: Exception) -> bool:
    return isinstance(error, exc.FailOnRecompileLimitHit)


def user_stack_of(error: Exception) -> list[FrameSummary]:
    """Where the traced code stood, outermost frame first."""
    return list(getattr(error, "real_stack", None) or ())
