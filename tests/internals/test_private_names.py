"""Each private name in torchere/internals still does, in the real library, what torchere uses it for."""

import functools
import io
import pickle
import subprocess
import sys
import warnings
import weakref
from contextlib import contextmanager
from datetime import timedelta
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Adam, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchere.internals import (
    apex,
    autograd,
    compiler,
    ddp,
    devices,
    distributed,
    fairscale,
    fsdp,
    lightning,
    modules,
    optimizers,
    tensors,
    torchmetrics,
)

from apex_on_cpu import disguised_as_cuda


@contextmanager
def relies_on(library, *names):
    """Decorates a test, so that its failure says which private names to look for in the library's new release."""
    try:
        yield
    except Exception as error:
        raise AssertionError(
            f"{library} has removed or changed {' or '.join(names)}. Adapt torchere/internals. The cause: {error!r}"
        ) from error


def test_a_failure_names_the_library_and_the_name():
    with pytest.raises(AssertionError, match="torch has removed or changed _gone"), relies_on("torch", "_gone"):
        torch._gone()


@pytest.fixture
def one_rank():
    """A process group of this process alone, and its store."""
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1, timeout=timedelta(seconds=20))
    yield store
    dist.destroy_process_group()


def installed(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip(name, exc_type=ImportError)


# Tensors


@relies_on("torch", "_foreach_mul_", "_foreach_div_")
def test_scaling_many_tensors():
    values = [torch.tensor(2.0), torch.tensor(4.0)]
    tensors.multiply_all(values, 3)
    tensors.divide_all(values, 2)
    assert values == [3, 6]


@relies_on("torch", "_foreach_add_", "_foreach_copy_")
def test_copying_and_adding_many_tensors():
    values = [torch.tensor(2.0), torch.tensor(4)]
    tensors.add_all(copies := tensors.clone_all(values), values)
    assert (values, copies) == ([2, 4], [4, 8])


@relies_on("torch", "Tensor._backward_hooks", "_post_accumulate_grad_hooks")
def test_hooks_for_a_gradient_are_seen():
    weight = nn.Parameter(torch.ones(()))
    for register in (weight.register_hook, weight.register_post_accumulate_grad_hook):
        with register(lambda _: None):
            assert tensors.any_has_gradient_hooks([weight])
        assert not tensors.any_has_gradient_hooks([weight])


@relies_on("torch", "Tensor._values")
def test_the_values_of_an_uncoalesced_tensor():
    with torch.sparse.check_sparse_tensor_invariants():
        sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,))
    tensors.stored_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [0, 10, 0, 0]


@relies_on("torch", "Tensor._version")
def test_counting_changes():
    before = tensors.change_count(tensor := torch.ones(1))
    assert tensors.change_count(tensor) == before < tensors.change_count(tensor.add_(1))


@relies_on("torch", "Tensor._use_count")
def test_which_tensors_can_be_swapped():
    free, in_graph, watched = (nn.Parameter(torch.ones(1)) for _ in range(3))
    _holders = in_graph.square(), weakref.ref(watched)
    assert [tensors.can_be_swapped(tensor) for tensor in (free, in_graph, watched)] == [True, False, False]


@relies_on("torch", "torch.serialization._get_layout")
def test_what_a_pickled_layout_calls():
    named = []

    class Listener(pickle.Unpickler):
        def find_class(self, module, name):
            named.append((module, name))
            return super().find_class(module, name)

    Listener(io.BytesIO(pickle.dumps(torch.strided))).load()
    assert named == [tensors.LAYOUT_LOADER]


# Modules


@relies_on("torch", "Module._parameters", "Module._buffers", "Module._modules")
def test_slots_are_the_modules_own_dicts():
    layer = nn.Linear(1, 1, bias=False)
    parameters, buffers = modules.parameter_slots(layer), modules.buffer_slots(layer)
    children = modules.child_slots(layer)
    layer.register_buffer("count", torch.ones(1))
    layer.first = layer.second = nn.ReLU()
    assert parameters == {"weight": layer.weight, "bias": None} and buffers == {"count": layer.count}
    assert children == {"first": layer.first, "second": layer.first}


@relies_on("torch", "Module._replicate_for_data_parallel", "Module._parameters")
def test_a_replica_takes_computed_parameters():
    layer = nn.Linear(1, 3, bias=False)
    replica = modules.empty_replica(layer)
    assert replica.out_features == 3 and not list(replica.parameters())
    modules.set_parameter_slots(replica, {"weight": (doubled := layer.weight * 2)})
    assert next(replica.parameters()) is doubled and layer.weight.is_leaf


@relies_on("torch", "Module._apply")
def test_converting_some_tensors():
    model = nn.Sequential(norm := nn.BatchNorm1d(2))
    modules.convert_tensors(model, lambda tensor: tensor.double() if tensor.ndim else tensor)
    assert norm.weight.dtype == norm.running_mean.dtype == torch.float64
    assert norm.num_batches_tracked.dtype == torch.int64


@relies_on("torch", "Module._load_state_dict_pre_hooks", "Module._load_state_dict_post_hooks")
@pytest.mark.parametrize("register", ["register_load_state_dict_pre_hook", "register_load_state_dict_post_hook"])
def test_a_modules_load_hooks_are_seen(register):
    layer = nn.Linear(1, 1)
    assert not modules.has_loading_code(layer)
    getattr(layer, register)(print)
    assert modules.has_loading_code(layer)


@relies_on("torch", "Module._load_from_state_dict")
def test_a_layers_own_loading_is_seen():
    assert modules.has_loading_code(nn.BatchNorm1d(1))  # It converts the states of older releases.


@relies_on("torch", "Module._state_dict_hooks")
def test_removing_a_state_dict_hook_without_its_handle():
    layer = nn.Linear(1, 1)
    layer.register_state_dict_post_hook(lambda module, state, *_: state.clear())
    assert not layer.state_dict()
    modules.state_dict_hooks(layer).clear()
    assert layer.state_dict()


@relies_on("torch", "_ConvNd")
def test_recognising_convolutions():
    layers = nn.Conv1d(1, 1, 1), nn.ConvTranspose3d(1, 1, 1), nn.Linear(1, 1)
    assert [modules.is_convolution(layer) for layer in layers] == [True, True, False]


@relies_on("torch", "the key _extra_state")
def test_the_key_of_extra_state():
    class Noting(nn.Module):
        def get_extra_state(self):
            return "note"

    assert nn.Sequential(Noting()).state_dict() == {f"0.{modules.EXTRA_STATE_SUFFIX}": "note"}


# Optimizers


def sgd():
    return SGD([nn.Parameter(torch.ones(1))], lr=1)


def warns_on_step(scheduler):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    return bool(caught)


@relies_on("torch", "Optimizer._opt_called")
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_scheduler_may_step_first(is_marked):
    scheduler = lr_scheduler.StepLR(optimizer := sgd(), 1)
    if is_marked:
        optimizers.mark_as_stepped(optimizer)
    assert warns_on_step(scheduler) != is_marked


@relies_on("torch", "Optimizer.step._wrapped_by_lr_sched", "Optimizer._opt_called")
@pytest.mark.parametrize("is_marked", [False, True])
def test_a_scheduler_may_be_given_another_optimizer(is_marked):
    scheduler = lr_scheduler.StepLR(sgd(), 1)
    scheduler.optimizer = other = sgd()
    other.param_groups[0]["initial_lr"] = 1
    if is_marked:
        optimizers.mark_as_watched_by_schedulers(other)
    other.step()
    assert warns_on_step(scheduler) != is_marked


@relies_on("torch", "SequentialLR._schedulers", "ChainedScheduler._schedulers")
def test_the_schedulers_inside_another():
    optimizer = sgd()
    inner = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.StepLR(optimizer, 1)]
    for outer in (lr_scheduler.SequentialLR(optimizer, inner, [2]), lr_scheduler.ChainedScheduler(inner)):
        assert list(optimizers.inner_schedulers(outer)) == inner
    assert not optimizers.inner_schedulers(inner[0])


@relies_on("torch", "Optimizer._optimizer_load_state_dict_pre_hooks")
def test_an_optimizers_load_hooks_are_seen():
    optimizer = sgd()
    assert not optimizers.has_load_pre_hooks(optimizer)
    optimizer.register_load_state_dict_pre_hook(print)
    assert optimizers.has_load_pre_hooks(optimizer)


@relies_on("torch", "Optimizer.step._wrapped_by_lr_sched")
def test_a_schedulers_wrapper_is_told_from_a_step_of_the_users():
    lr_scheduler.StepLR(optimizer := sgd(), 1)
    assert "step" in vars(optimizer) and not optimizers.has_own_step(optimizer)
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    assert optimizers.has_own_step(optimizer)


@relies_on("torch", "_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
def test_hooks_around_an_optimizers_step_are_seen():
    optimizer = sgd()
    for register in (
        *(optimizer.register_step_pre_hook, optimizer.register_step_post_hook),
        *(register_optimizer_step_pre_hook, register_optimizer_step_post_hook),
    ):
        assert not optimizers.has_step_hooks(optimizer)
        with register(lambda *_: None):
            assert optimizers.has_step_hooks(optimizer)


@relies_on("torch", "_C._autograd._profiler_enabled", "Optimizer.profile_hook_step")
def test_the_quick_step_and_zero_grad_leave_out_only_unread_labels(monkeypatch):
    def update():
        weight.grad = torch.ones(())
        optimizers.step_quickly(optimizer)
        optimizers.zero_grad_quickly(optimizer)
        assert weight.grad is None

    labels, label = [], torch.autograd.profiler.record_function
    monkeypatch.setattr(torch.autograd.profiler, "record_function", lambda name: labels.append(name) or label(name))
    optimizer = SGD([weight := nn.Parameter(torch.zeros(()))], lr=1)
    update()
    assert weight == -1 and not labels
    with optimizer.register_step_post_hook(lambda *_: labels.append("hook")):
        update()
    assert labels == ["Optimizer.step#SGD.step", "hook"]
    with torch.autograd.profiler.profile():
        update()
    assert labels[2:] == ["Optimizer.step#SGD.step", "Optimizer.zero_grad#SGD.zero_grad"]
    optimizer.step = optimizer.zero_grad = lambda: labels.append("own")
    optimizers.step_quickly(optimizer), optimizers.zero_grad_quickly(optimizer)
    assert labels[4:] == ["own", "own"]


@relies_on("torch", "Optimizer._optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
def test_an_optimizers_step_hooks_can_be_lent_and_silenced():
    first, second, calls = sgd(), sgd(), []
    optimizers.share_step_hooks(first, second)
    first.register_step_pre_hook(lambda *_: calls.append("pre"))
    first.register_step_post_hook(lambda *_: calls.append("post"))
    with optimizers.without_step_hooks(first):
        first.step()
    assert not calls
    first.step(), second.step()
    assert calls == ["pre", "post"] * 2


@relies_on(
    "torch",
    *("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks", "_optimizer_load_state_dict_post_hooks"),
)
def test_an_optimizer_can_be_copied_without_its_hooks():
    optimizer, calls = sgd(), []
    for event in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{event}_{when}_hook")(lambda *_: calls.append(1))
    vars(optimizer).update(optimizers.drop_hooks(vars(optimizer)))
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert not calls


@relies_on("torch", "Module._non_persistent_buffers_set", "_modules", "_parameters", "_buffers")
def test_the_slots_of_many_modules_are_read_at_once():
    model = nn.Sequential(layer := nn.Linear(1, 1, bias=False))
    layer.register_buffer("saved", None)
    layer.register_buffer("cache", None, persistent=False)
    assert modules.children_of([model, layer]) == [layer]
    assert list(map(id, modules.parameters_in([model, layer]))) == [id(layer.weight), id(None)]
    assert modules.buffers_in([model, layer]) == [("saved", None), ("cache", None)]
    assert set(modules.unsaved_buffers(layer)) == {"cache"}


@relies_on("torch", "FSDPState._fsdp_param_groups", "FSDPParam._unsharded_param")
def test_a_gathered_parameter_leads_back_to_its_shard(one_rank):
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(nn.Linear(2, 2, bias=False), mesh=dist.init_device_mesh("cpu", (1,)))
    shard = layer.weight
    assert not fsdp.shards_by_gathered(layer)
    layer(torch.ones(2))
    assert layer.weight is not shard and fsdp.shards_by_gathered(layer)[layer.weight] is shard


@relies_on("torch", "Node._sequence_nr")
@pytest.mark.parametrize("is_used_early", [False, True])
def test_the_order_of_gradients_is_known_before_backward(is_used_early):
    weights, arrived = [nn.Parameter(torch.ones(1)) for _ in range(3)], []
    for weight in weights:
        weight.register_post_accumulate_grad_hook(arrived.append)
    last = weights[2].clone() if is_used_early else weights[2]
    loss = (weights[0].exp() * weights[1] * last).sum()
    expected = autograd.gradient_order(loss)
    loss.backward()
    assert list(map(id, arrived)) == list(map(id, expected)) and (arrived[-1] is weights[2]) == is_used_early


@relies_on("torch", "Optimizer._step_supports_amp_scaling")
@pytest.mark.parametrize("fused", [False, True])
def test_fused_optimizers_read_found_inf(fused):
    assert optimizers.reads_found_inf(Adam([nn.Parameter(torch.ones(1))], fused=fused)) == fused


@relies_on("torch's GradScaler", "_step_supports_amp_scaling")
@pytest.mark.parametrize("reads", [False, True])
def test_the_scaler_leaves_skipping_to_an_optimizer_that_reads_found_inf(reads):
    weight, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu")
    optimizer = SimpleNamespace(param_groups=[{"params": [weight]}], step=lambda: optimizer.found_inf.item())
    optimizers.set_reads_found_inf(optimizer, reads)
    scaler.scale(weight * torch.inf).backward()
    assert scaler.step(optimizer) == (1 if reads else None)


# The compiler


@pytest.fixture
def backend():
    """A backend for ``torch.compile`` that counts the graphs it is given."""

    def count(graph, inputs):
        count.graphs += 1
        return graph.forward

    count.graphs = 0
    yield count
    torch.compiler.reset()


@relies_on("torch", "torch._compile._disable_dynamo")
def test_a_function_that_is_never_compiled(backend):
    is_compiling = compiler.never_compiled(lambda: torch.compiler.is_compiling())
    result, was_compiled = torch.compile(lambda x: (x + 1, is_compiling()), backend=backend)(torch.ones(()))
    assert (result, was_compiled, backend.graphs) == (2, False, 1)


@relies_on("torch", "OptimizedModule._orig_mod")
def test_the_module_inside_a_compiled_one(backend):
    model = nn.Sequential(torch.compile(layer := nn.Linear(1, 1), backend=backend))
    assert compiler.uncompiled(model[0]) is compiler.uncompiled(layer) is layer
    assert [compiler.uncompiled_name(name) for name in model.state_dict()] == ["0.weight", "0.bias"]


@relies_on("torch", "OptimizedModule.dynamo_ctx")
def test_compiling_a_function_as_a_module_was(backend):
    layer = nn.Linear(1, 1)
    assert compiler.compiler_of(layer) is None
    compile_alike = compiler.compiler_of(torch.compile(layer, backend=backend))
    assert (compile_alike(lambda x: x + 1)(torch.ones(())), backend.graphs) == (2, 1)


# torch.distributed and DistributedDataParallel


@relies_on("torch", "_get_default_store")
def test_the_default_store(one_rank):
    keys = one_rank.num_keys()
    distributed.default_store().set("key", "value")
    assert one_rank.num_keys() == keys + 1


@relies_on("torch", "_broadcast_coalesced")
def test_broadcasting_in_buckets(one_rank):
    values = [torch.tensor(1.0), torch.tensor(2)]
    distributed.broadcast_in_buckets(values, src=0, bucket_bytes=1024)
    assert values == [1, 2]


def watched_ddp(module):
    """DDP around the module, and a list that grows by the parameters whose gradients it averages."""
    wrapper, averaged = DistributedDataParallel(module), []

    def note(_, bucket):
        averaged.extend(bucket.parameters())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    wrapper.register_comm_hook(None, note)
    return wrapper, averaged


@relies_on("torch", "_ddp_params_and_buffers_to_ignore")
def test_what_ddp_ignores(one_rank):
    marked, layer = nn.Linear(1, 2), nn.Linear(1, 2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(marked, ["bias"])
    assert list(ddp.ignored_names(marked)) == ["bias"] and not ddp.ignored_names(layer)
    ddp.set_ignored_names(model := nn.Sequential(layer), ["0.bias"])
    wrapper, averaged = watched_ddp(model)
    wrapper(torch.ones(1)).sum().backward()
    assert [parameter.shape for parameter in averaged] == [layer.weight.shape]


@relies_on("torch", "DistributedDataParallel._active_ddp_module")
def test_the_compiler_cuts_its_graph_at_ddps_buckets(one_rank, backend):
    model = nn.Sequential(*(nn.Linear(600, 600) for _ in range(3)))  # Each is larger than DDP's first bucket.
    ddp.show_to_compiler(DistributedDataParallel(model, bucket_cap_mb=1))
    try:
        torch.compile(lambda x: model(x), backend=backend)(torch.ones(1, 600))
    finally:
        ddp.show_to_compiler(None)
    assert backend.graphs > 1


@relies_on("torch", "DistributedDataParallel._check_reducer_finalized")
@pytest.mark.parametrize("uses_all", [False, True])
def test_whether_ddp_has_averaged_all_gradients(one_rank, uses_all):
    layer = nn.Linear(1, 1)
    layer.spare = None if uses_all else nn.Linear(1, 1)
    (wrapper := DistributedDataParallel(layer))(torch.ones(1)).sum().backward()
    assert ddp.has_averaged_all_gradients(wrapper) == uses_all


@relies_on("torch", "DistributedDataParallel._remove_autograd_hooks")
@pytest.mark.parametrize("is_removed", [False, True])
def test_removing_ddps_hooks(one_rank, is_removed):
    wrapper, averaged = watched_ddp(nn.Linear(1, 1))
    loss = wrapper(torch.ones(1)).sum()
    if is_removed:
        ddp.remove_gradient_hooks(wrapper)
    loss.backward()
    assert bool(averaged) != is_removed


# FSDP


def fully_sharded(layer):
    from torch.distributed.fsdp import fully_shard

    fully_shard(layer, mesh=dist.device_mesh.init_device_mesh("cpu", (1,)))
    with torch.no_grad():
        layer(torch.ones(1, 2))  # FSDP finishes its state in the first call.
    layer.reshard()
    return layer


@relies_on(
    "torch's FSDP",
    *("_get_fsdp_state", "_fsdp_param_group", "_unsharded_param", "_init_mp_dtypes", "_orig_dtype", "_reduce_dtype"),
)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_changing_a_units_precision(one_rank, is_frozen):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    layer = fully_sharded(nn.Linear(2, 2).requires_grad_(not is_frozen))
    group = layer._get_fsdp_state()._fsdp_param_group
    assert hasattr(group, "_reduce_dtype")  # Under another name, setting it would do nothing, and raise nothing.
    fsdp.set_precision_policy(layer, MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert (group._orig_dtype, group._reduce_dtype) == (torch.float32, torch.float32)
    layer.requires_grad_()
    layer(torch.ones(1, 2, dtype=torch.bfloat16)).sum().backward()  # float32 weights would refuse this input.
    assert layer.weight.grad.dtype == torch.float32


@relies_on("torch's FSDP", "_get_fsdp_state", "_comm_ctx.all_gather_copy_in_stream")
def test_the_stream_that_reads_the_shards(one_rank):
    assert isinstance(fsdp.shard_copy_stream(fully_sharded(nn.Linear(2, 2))), torch.cpu.Stream)


# fairscale


@pytest.fixture
def sharded(one_rank):
    """fairscale's wrapper around six parameters."""
    installed("fairscale")
    from fairscale.nn import ShardedDataParallel
    from fairscale.optim import OSS

    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(3)))
    return ShardedDataParallel(model, OSS(model.parameters(), SGD, lr=1), reduce_buffer_size=0)


@pytest.fixture
def network(monkeypatch):
    """Lists each gradient that is sent and each wait for one. None arrives until it is waited for."""
    events = []

    def reduce(*args, **kwargs):
        events.append("send")
        return SimpleNamespace(is_completed=lambda: False, wait=lambda: events.append("wait"))

    monkeypatch.setattr(dist, "reduce", reduce)
    return events


@relies_on("fairscale", "ShardedDataParallel._try_consume_work_handle", "ShardedDataParallel._work_handles")
def test_limiting_fairscales_gradients_under_way(sharded, network):
    fairscale.limit_gradients_under_way(sharded, 2)
    sharded(torch.ones(1)).sum().backward()
    assert network == ["send", "send", *["send", "wait"] * 4, "wait", "wait"]


@relies_on("fairscale", "ShardedDataParallel._setup_backward_hooks")
@pytest.mark.parametrize("is_removed", [False, True])
def test_removing_fairscales_hooks(sharded, network, is_removed):
    loss = sharded(torch.ones(1)).sum()
    if is_removed:
        fairscale.remove_gradient_hooks(sharded)
    loss.backward()
    assert bool(network) != is_removed


# torchmetrics


@pytest.fixture
def total():
    """A metric that has summed up 2 and 3."""
    metric = installed("torchmetrics").SumMetric()
    metric(2.0)
    metric(3.0)
    return metric


@relies_on("torchmetrics", "Metric._forward_cache")
def test_a_metrics_last_forward_value(total):
    assert torchmetrics.last_forward_value(total) == 3
    torchmetrics.set_last_forward_value(total, "replaced")
    assert torchmetrics.last_forward_value(total) == "replaced"


@relies_on("torchmetrics", "Metric._computed")
def test_forgetting_a_computed_value(total):
    total.compute()
    total.sum_value = torch.tensor(7.0)
    assert total.compute() == 5
    torchmetrics.forget_computed_value(total)
    assert total.compute() == 7


@relies_on("torchmetrics", "Metric._update_count")
def test_setting_the_update_count(total):
    torchmetrics.set_update_count(total, 9)
    assert total.update_count == 9


@relies_on("torchmetrics", "Metric._reductions")
def test_the_reductions_of_a_metrics_states(total):
    assert torchmetrics.state_reductions(total)["sum_value"](torch.tensor([1, 2])) == 3


@relies_on("torchmetrics", "Metric._sync_dist")
def test_replacing_a_metrics_sync(one_rank, total):
    def sync(*args, **kwargs):
        total.sum_value = torch.tensor(7.0)

    torchmetrics.replace_sync(total, sync)
    assert torchmetrics.replaced_sync(total) is sync and total.compute() == 7
    torchmetrics.restore_sync(total)
    total.update(1.0)
    assert torchmetrics.replaced_sync(total) is None and total.compute() == 6


# Devices, Apex and Lightning


@pytest.mark.cuda
@relies_on("torch", "torch._C._cuda_clearCublasWorkspaces")
def test_freeing_cublas_workspaces():
    matrix = torch.ones(8, 8, device="cuda")
    assert (matrix @ matrix).sum() == 512
    before = torch.cuda.memory_allocated()
    devices.free_cublas_workspaces()
    assert torch.cuda.memory_allocated() <= before  # The simulated GPU has no workspaces.


@pytest.mark.xla
@pytest.mark.skipif(not find_spec("torch_xla"), reason="needs torch_xla: make test-xla")
@relies_on("torch_xla", "torch_xla._internal.tpu.num_available_chips")
def test_counting_tpu_chips():
    # In a process of its own, because importing torch_xla changes torch for all later tests.
    program = "from torchere.internals.devices import count_tpu_chips; print(count_tpu_chips())"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split()[-1].isdigit()


@pytest.mark.filterwarnings("ignore:The torch.cuda.*DtypeTensor constructors")
@relies_on("Apex", "apex.amp._amp_state", "AmpHandle._deactivate")
def test_undoing_apexs_patches():
    amp, original = installed("apex.amp"), torch.mm
    with disguised_as_cuda():
        amp.initialize(nn.Linear(1, 1), opt_level="O1", verbosity=0)
        was_patched = torch.mm is not original
        apex.unpatch_torch()
    assert was_patched and torch.mm is original


@pytest.mark.lightning_trainer
@pytest.mark.filterwarnings("ignore")  # Lightning's advice on the machine and the loader.
@relies_on("Lightning", "the key _batches_that_stepped")
def test_the_count_of_updates_in_lightnings_checkpoint():
    pl = installed("lightning.pytorch")
    from lightning.pytorch.demos.boring_classes import BoringModel

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, limit_train_batches=4, accumulate_grad_batches=2, **quiet)
    trainer.fit(BoringModel())
    trainer.save_checkpoint("lightning.ckpt")
    assert lightning.batches_that_stepped(torch.load("lightning.ckpt")["loops"]["fit_loop"]) == 2
