"""The private names in torchere/internals/dynamo.py still mean what it takes them to."""

import random

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from torchere.internals import dynamo


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_a_backend_sees_examples_and_what_the_code_assigns_to():
    read, written, unused, seen = {"a": 1}, {"a": 1}, {}, {}

    def function(x):
        written["a"] = read["a"] + 1
        return x * 2

    def backend(graph, inputs):
        seen["changed"] = [dynamo.is_changed_by_traced_code(each) for each in (read, written, unused)]
        seen["examples"] = [dynamo.example_of(node) for node in graph.graph.nodes]
        return graph.forward

    torch.compile(function, backend=backend, fullgraph=True)(torch.ones(3, requires_grad=True))
    assert seen["changed"] == [False, True, False], "dynamo's side_effects has changed"
    given, doubled, _ = seen["examples"]
    assert doubled.grad_fn.next_functions[0][0].variable is given, 'a node\'s "example_value" has changed'


def test_an_input_that_is_kept_in_place_is_static_for_cuda_graphs():
    static = []

    def lower(graph, inputs):
        static.extend(TracingContext.get().fw_metadata.static_input_indices)
        return graph

    def backend(graph, inputs):
        dynamo.keep_in_place(graph.graph.find_nodes(op="placeholder")[1])
        return aot_autograd(fw_compiler=lower)(graph, inputs)

    torch.compile(lambda x, y: x + y, backend=backend)(torch.ones(1), torch.ones(1))
    assert static == [1], "_dynamo_static_input_type has changed"


def test_pythons_random_numbers_are_found_among_the_inputs():
    seen = []

    def backend(graph, inputs):
        seen.extend(dynamo.misread_inputs(graph).values())
        return graph.forward

    torch.compile(lambda x: x * random.uniform(1, 2), backend=backend, fullgraph=True)(torch.ones(2).double())
    assert seen == [torch.float32], "RandomValueSource has changed"


def test_a_hook_that_a_layer_gets_later_is_called():
    layer = nn.Identity()
    with dynamo.faithful_to_eager():
        compiled = torch.compile(lambda x: layer(x + 1), backend=dynamo.backend_named("eager", None))
        compiled(torch.ones(()))
        layer.register_forward_hook(lambda _, inputs, output: -output)
        assert compiled(torch.ones(())) == -2, "skip_nnmodule_hook_guards has changed"


def failure_of(function, *calls, backend="eager"):
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    with pytest.raises(dynamo.COMPILE_ERRORS) as caught:
        for arguments in calls:
            compiled(torch.ones(()), *arguments)
    return caught.value


def test_a_graph_break_has_a_place():
    error = failure_of(lambda x: x if x > 0 else -x, ())
    assert dynamo.user_stack_of(error)[-1].filename == __file__, "real_stack has changed"
    assert not dynamo.backend_failure(error) and not dynamo.is_recompile_limit(error)


def test_a_backends_error_is_kept():
    error = failure_of(lambda x: -x, (), backend=lambda graph, inputs: 1 / 0)
    assert isinstance(dynamo.backend_failure(error), ZeroDivisionError), "inner_exception has changed"
    assert dynamo.is_restart(torch._dynamo.exc.TensorifyScalarRestartAnalysis()) and not dynamo.is_restart(error)


def test_the_guard_that_failed_last():
    def function(x, label):
        return x * label.count("x")

    with torch._dynamo.config.patch(recompile_limit=2):
        assert dynamo.is_recompile_limit(failure_of(function, ["a"], ["b"], ["c"]))
    assert dynamo.failed_guard(function) == "label == 'b'", "guard_failures has changed"


def test_a_missing_cpp_compiler_is_noticed():
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        assert not dynamo.finds_cpp_compiler(), "get_cpp_compiler has changed"


def test_inductor_takes_options():
    assert dynamo.inductor({"fallback_random": True}).config == {"fallback_random": True}, (
        "_TorchCompileInductorWrapper has changed"
    )
