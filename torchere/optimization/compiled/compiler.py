"""Compiling a function into a single graph, or saying why that cannot be done."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from torchere.distributed.autograd_graph import leaves_of
from torchere.errors import ConfigurationError
from torchere.internals import dynamo
from torchere.optimization.compiled import graphs
from torchere.optimization.compiled.optimizer import step_optimizer

_INDUCTOR_OPTIONS = {"fallback_random": True}
"""Dropout then draws the numbers that it would draw eagerly."""

_copies = count()


class NotOneGraph(Exception):
    """Raised before anything has run. The message says what is in the way, and how to change that."""


class StepChangesUpdate(NotOneGraph):
    """The step assigns to something that the update has read beforehand, such as the learning rate."""


class Compiler:
    """``backend``, ``options`` and ``dynamic`` are those of ``torch.compile``."""

    def __init__(
        self,
        device: torch.device,
        backend: str | Callable[..., Any] = "inductor",
        options: dict[str, Any] | None = None,
        dynamic: bool | None = None,
    ) -> None:
        self._dynamic, self._uses_cuda_graphs = dynamic, False
        if backend != "inductor":
            self._for_parts = self._for_whole = dynamo.backend_named(backend, options)
            return
        if not dynamo.finds_cpp_compiler():
            raise ConfigurationError(
                'compile="update" needs a C++ compiler, and found none. Install g++ or clang++, or name yours in the '
                "environment variable CXX; or leave compile out."
            )
        whole = _INDUCTOR_OPTIONS | {"triton.cudagraphs": device.type == "cuda"} | (options or {})
        self._uses_cuda_graphs = whole["triton.cudagraphs"]
        self._for_whole = dynamo.inductor(whole)
        self._for_parts = dynamo.inductor(whole | {"triton.cudagraphs": False})

    def in_parts(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Ordinary ``torch.compile``, which runs eagerly what it cannot trace, and leaves backward to autograd."""
        return torch.compile(partial(_own_copy(_call), function), backend=self._for_parts, dynamic=self._dynamic)

    def whole(self, function: Any, read_before: Callable[[], Iterable[object]] = tuple) -> Callable[..., Any]:
        """One of ``graphs``. A call raises ``NotOneGraph`` if tracing fails, or changes any of ``read_before()``."""
        backend = partial(self._compile, read_before=read_before)
        compiled = torch.compile(_own_copy(function), backend=backend, fullgraph=True, dynamic=self._dynamic)

        def run(*args: Any) -> Any:
            if self._uses_cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            try:
                return compiled(*args)
            except dynamo.COMPILE_ERRORS as error:
                raise _explained(error) from None

        return run

    def _compile(self, graph: fx.GraphModule, inputs: list[Any], read_before: Callable[[], Iterable[object]]) -> Any:
        if any(map(dynamo.is_changed_by_traced_code, read_before())):
            raise StepChangesUpdate(
                "training_step changes the optimizer or the Trainer. Do that in on_train_batch_start, or in a scheduler"
            )
        for node in graph.graph.nodes:
            if node.target is graphs.differentiate:
                _check_leaves(node)
            if node.target is step_optimizer:
                fx.node.map_arg(node.args[1], dynamo.keep_in_place)
        _detach_outputs(graph)
        compiled = self._for_whole(graph, inputs)
        return partial(_with_own_outputs, compiled) if self._uses_cuda_graphs else compiled


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _own_copy(function: Any) -> Any:
    """Dynamo remembers each function's shapes and counts its recompilations. One run must not affect the next."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    return FunctionType(code, function.__globals__)


def _check_leaves(node: fx.Node) -> None:
    """The graph gives gradients to the optimizer's parameters alone, where backward gives them to every leaf."""
    loss, *others = map(dynamo.example_of, node.all_input_nodes)
    known = set(map(id, others))
    for leaf in leaves_of(loss):
        if id(leaf) not in known:
            raise NotOneGraph(
                f"the loss depends on a tensor of shape {tuple(leaf.shape)} that needs a gradient, but is no parameter "
                "of the optimizer. Freeze it with requires_grad_(False), or compute it within training_step"
            )


def _detach_outputs(graph: fx.GraphModule) -> None:
    """Backward has run already. Otherwise the compiler would prepare a second one, for whatever the step keeps."""
    output = graph.graph.output_node()

    def detached(node: fx.Node) -> fx.Node:
        needs_gradient = getattr(dynamo.example_of(node), "requires_grad", False)
        return graph.graph.call_method("detach", (node,)) if needs_gradient else node

    with graph.graph.inserting_before(output):
        output.args = fx.node.map_arg(output.args, detached)
    graph.recompile()


def _with_own_outputs(compiled: Callable[..., Any], *args: Any) -> list[Any]:
    """A CUDA graph writes each run's outputs into the same memory, but users' code may keep them."""
    outputs = compiled(*args)
    copies = iter(dynamo.clone_all([output for output in outputs if isinstance(output, Tensor)]))
    return [next(copies) if isinstance(output, Tensor) else output for output in outputs]


def _explained(error: Exception) -> NotOneGraph:
    cause = dynamo.cause_of(error)
    if isinstance(cause, NotOneGraph):
        return cause
    if dynamo.is_recompile_limit(error):
        return NotOneGraph(
            "something that the step reads keeps changing, and each change needs a new graph. Run with "
            "TORCH_LOGS=recompiles to see what, and keep that in a tensor"
        )
    place = next((f" at {frame.filename}:{frame.lineno}" for frame in reversed(dynamo.user_stack_of(error))), "")
    summary = next(iter(str(cause).strip().splitlines()), type(cause).__name__).rstrip(".")
    return NotOneGraph(f"there is a graph break{place} ({summary}). Move that code to a hook, such as on_train_batch_end")
