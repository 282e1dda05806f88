"""Compiling a function into a single graph, or saying why that cannot be done."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from torchere.distributed.autograd_graph import leaves_of
from torchere.errors import ConfigurationError
from torchere.internals import dynamo
from torchere.internals.tensors import clone_all
from torchere.optimization.compiled.graphs import differentiate
from torchere.optimization.compiled.obstacles import KeepsChanging, NotOneGraph, StepChangesUpdate
from torchere.optimization.compiled.optimizer import step_optimizer

_INDUCTOR_OPTIONS = {
    "fallback_random": True,  # Dropout then draws the numbers that it would draw eagerly.
    "size_asserts": False,  # Dynamo's guards have checked each input already.
}

_MAX_COMPILATIONS_IN_A_ROW = 4
"""Dynamo needs a few calls to learn which shapes and numbers vary. A function that needs more never settles."""

_MAX_INPUTS_OF_A_SMALL_GRAPH = 500
"""A small graph gains a tenth from calling its kernels in C++. A large one gains nothing, and compiles on one core."""

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])

_copies = count()


class Compiler:
    """``backend``, ``options`` and ``dynamic`` are those of ``torch.compile``. ``say`` is told of each failure."""

    def __init__(
        self,
        device: torch.device,
        say: Callable[[str], None],
        backend: str | Callable[..., Any] = "inductor",
        options: dict[str, Any] | None = None,
        dynamic: bool | None = None,
    ) -> None:
        self._say, self.dynamic = say, dynamic
        self.has_dynamic_shapes = False
        self._recording: dynamo.Backend | None = None
        self._for_small: dynamo.Backend | None = None
        if backend != "inductor":
            self._plain = dynamo.backend_named(backend, options)
            return
        if not dynamo.finds_cpp_compiler():
            raise ConfigurationError(
                'compile="update" needs a C++ compiler, and found none. Install g++ or clang++, or name yours in the '
                "environment variable CXX; or leave compile out."
            )
        options = _INDUCTOR_OPTIONS | {"triton.cudagraphs": device.type == "cuda"} | (options or {})
        self._plain = dynamo.inductor(options | {"triton.cudagraphs": False})
        self._recording = dynamo.inductor(options) if options["triton.cudagraphs"] else None
        self._for_small = dynamo.inductor({"cpp_wrapper": True} | options) if device.type == "cpu" else None

    def in_parts(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Ordinary ``torch.compile``, which runs eagerly what it cannot trace, and leaves backward to autograd."""
        return partial(torch.compile(_own_copy(_call), backend=self._compile_part, dynamic=self.dynamic), function)

    def _compile_part(self, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        self._note_shapes(graph)
        try:
            return _with_traced_dtypes(self._plain, graph, inputs)
        except Exception as error:
            if dynamo.is_restart(error):
                raise
            self._say(_compiler_failure(error))
            return graph.forward

    def compile_whole(self, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        self._note_shapes(graph)
        return _with_traced_dtypes(self._fastest, graph, inputs)

    def _fastest(self, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        if self._for_small and len(inputs) <= _MAX_INPUTS_OF_A_SMALL_GRAPH:
            return self._for_small(graph, inputs)
        # A CUDA graph would be recorded anew for each value of an integer, such as a length or the batch's index.
        if self._recording is None or not all(isinstance(each, Tensor) for each in inputs):
            return self._plain(graph, inputs)
        return partial(_replay, self._recording(graph, inputs))

    def _note_shapes(self, graph: fx.GraphModule) -> None:
        examples = map(dynamo.example_of, graph.graph.find_nodes(op="placeholder"))
        sizes = (size for example in examples if isinstance(example, Tensor) for size in example.shape)
        self.has_dynamic_shapes |= any(isinstance(size, torch.SymInt) for size in sizes)


class OneGraph:
    """A function of ``graphs``, compiled. A call raises ``NotOneGraph`` if it cannot be one.

    ``read_before`` lists objects that the caller has read for the call, and that the traced code must not assign to.
    """

    def __init__(self, compiler: Compiler, function: Any, read_before: Callable[[], Iterable[object]] = tuple) -> None:
        self._compiler, self._read_before, self._function = compiler, read_before, _own_copy(function)
        self._compiled = torch.compile(self._function, backend=self._compile, fullgraph=True, dynamic=compiler.dynamic)
        self.calls = 0
        """Those that have returned."""
        self._compiled_in: set[int] = set()

    def __call__(self, *args: Any) -> Any:
        try:
            result = self._compiled(*args)
        except dynamo.COMPILE_ERRORS as error:
            raise self._explained(error) from None
        self.calls += 1
        return result

    def _compile(self, graph: fx.GraphModule, inputs: list[Any]) -> Any:
        if self._compiled_in.issuperset(range(self.calls - _MAX_COMPILATIONS_IN_A_ROW, self.calls)):
            raise self._keeps_changing()
        if any(map(dynamo.is_changed_by_traced_code, self._read_before())):
            raise StepChangesUpdate(
                "training_step changes the optimizer or the Trainer. Do that in on_train_batch_start, or in a scheduler"
            )
        for node in graph.graph.find_nodes(op="call_function", target=differentiate):
            _check_leaves(graph.graph, *node.args[:2])
        self._compiled_in.add(self.calls)
        for node in graph.graph.find_nodes(op="call_function", target=step_optimizer):
            fx.node.map_arg(node.args[1], dynamo.keep_in_place)  # The parameters and their state.
        _detach_outputs(graph)
        return self._compiler.compile_whole(graph, inputs)

    def _keeps_changing(self) -> KeepsChanging:
        return KeepsChanging(
            f"each step needs a new graph: the latest relied on `{dynamo.failed_guard(self._function)}`. Keep what "
            "changes in a tensor, and append to lists in on_train_batch_end"
        )

    def _explained(self, error: Exception) -> NotOneGraph:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, NotOneGraph):
            cause = cause.__context__
        if cause is not None:
            return cause
        if dynamo.is_recompile_limit(error):
            return self._keeps_changing()
        if failure := dynamo.backend_failure(error):
            return NotOneGraph(_compiler_failure(failure))
        stack = dynamo.user_stack_of(error)
        own = [frame for frame in stack if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        return NotOneGraph(
            f"there is a graph break{place} ({_first_line(error)}). Write that in tensor operations, or move it to a "
            "hook such as on_train_batch_end"
        )


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _own_copy(function: Any) -> Any:
    """Dynamo remembers each function's shapes and counts its recompilations. One run must not affect the next."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    return FunctionType(code, function.__globals__)


def _check_leaves(graph: fx.Graph, loss: fx.Node, parameters: list[fx.Node]) -> None:
    """Backward gives every leaf a gradient. The graph may pass over only those that the step makes and then drops."""
    dropped = [node for node in graph.nodes if node.op != "placeholder" and graph.output_node() not in node.users]
    known = {id(dynamo.example_of(node)) for node in (*parameters, *dropped)}
    for leaf in leaves_of(dynamo.example_of(loss)):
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


def _with_traced_dtypes(backend: dynamo.Backend, graph: fx.GraphModule, inputs: list[Any]) -> Any:
    dtypes, compiled = dynamo.misread_inputs(graph), backend(graph, inputs)

    def cast_and_run(*args: Any) -> Any:
        return compiled(*(each.to(dtypes[index]) if index in dtypes else each for index, each in enumerate(args)))

    return cast_and_run if dtypes else compiled


def _replay(cuda_graph: Callable[..., Any], *args: Any) -> list[Any]:
    """A CUDA graph writes each run's outputs into the same memory, so users' code gets copies, which it may keep."""
    torch.compiler.cudagraph_mark_step_begin()
    outputs = cuda_graph(*args)
    copies = iter(clone_all([output for output in outputs if isinstance(output, Tensor)]))
    return [next(copies) if isinstance(output, Tensor) else output for output in outputs]


def _compiler_failure(error: BaseException) -> str:
    return f"torch's compiler has failed ({_first_line(error)}). Write that operation otherwise, or try a newer torch"


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
