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
from torch import fx
from torch._dynamo import exc
from torch._dynamo.source import RandomValueSource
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


def faithful_to_eager() -> AbstractContextManager[Any]:
    """Turns off the shortcuts by which compiled code can give another result, and lets more be traced."""
    config = torch._dynamo.config
    settings = {
        "use_numpy_random_stream": True,  # Or numpy.random draws from torch's generator.
        "skip_nnmodule_hook_guards": False,  # Or a hook that a layer gets later is never called.
        "skip_no_tensor_aliasing_guards_on_parameters": False,  # Or weights that are tied later count as two.
        "skip_tensor_guards_with_matching_dict_tags": False,  # Or a buffer that is resized keeps its old shape.
        "use_recursive_dict_tags_for_guards": False,  # Likewise.
        "use_lamba_guard_for_object_aliasing": False,  # The same check in C++, which is faster.
        "allow_unspec_int_on_nn_module": True,  # Or each value of self.global_step needs a graph.
    }
    if hasattr(config, "trace_autograd_ops"):  # For a step that calls torch.autograd.grad. torch 2.9 lacks it.
        settings["trace_autograd_ops"] = True
    return config.patch(settings)  # type: ignore[no-any-return]


# For a backend


def example_of(node: fx.Node) -> Any:
    """The value that the node had while dynamo traced. A tensor has no data, but it has its autograd graph."""
    return node.meta.get("example_value")


def is_changed_by_traced_code(thing: object) -> bool:
    """Whether the code being compiled assigns to this object, list or dict. Dynamo does that after the graph."""
    effects = InstructionTranslator.current_tx().output.side_effects
    return thing in effects and effects.is_modified(effects[thing])


def misread_inputs(graph: fx.GraphModule) -> dict[int, torch.dtype]:
    """The inputs that hold a float of Python's ``random``, each with the dtype that it was traced with.

    Dynamo passes them as float64 all the same, and Inductor's kernels would read those bytes as float32.
    """
    inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
    return {
        index: example_of(node).dtype
        for index, node in inputs
        if isinstance(getattr(node.meta.get("grapharg"), "source", None), RandomValueSource)
    }


def keep_in_place(node: fx.Node) -> fx.Node:
    """Say that this input stays at its address, without which a CUDA graph may not change it.

    The public ``mark_static_address`` would leave an attribute on the tensor, and so in checkpoints.
    """
    if node.op == "placeholder":
        node.meta.setdefault("tensor_dict", {}).setdefault("_dynamo_static_input_type", "unguarded")
    return node


# Errors


def is_restart(error: Exception) -> bool:
    """Whether a backend has raised this to have dynamo trace again."""
    return isinstance(error, exc.RestartAnalysis)


def backend_failure(error: Exception) -> Exception | None:
    """What the backend raised, if that is why compiling failed."""
    return error.inner_exception if isinstance(error, exc.BackendCompilerFailed) else None


def failed_guard(function: Callable[..., Any]) -> str:
    """The condition that no longer held when this function was last compiled again."""
    reasons = torch._dynamo.utils.guard_failures.get(function.__code__) or ["0/0: something that has changed"]
    latest = max(reasons[-torch._dynamo.config.recompile_limit :], key=lambda reason: _number_of_graph(str(reason)))
    return str(latest).splitlines()[0].partition(": ")[2].partition("  #")[0].strip()


def _number_of_graph(reason: str) -> int:
    """A reason begins as in ``3/1: ``, for the second graph of the fourth function."""
    return int(reason.partition(":")[0].partition("/")[2] or 0)


def is_recompile_limit(error: Exception) -> bool:
    return isinstance(error, exc.FailOnRecompileLimitHit)


def user_stack_of(error: Exception) -> list[FrameSummary]:
    """Where the traced code stood, outermost frame first."""
    return list(getattr(error, "real_stack", None) or ())
