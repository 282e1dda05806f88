"""Where DeepSpeed keeps a rank's share of each parameter and of its gradient, and what it leaves on a module.

Its public accessors gather whole tensors under stages 1 and 2, and return copies when offloading.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

PASS_COUNTERS = ("applied_pre_backward_ref_cnt", "ds_grads_remaining")
"""Attributes of each layer under stage 3, by which a forward pass tells the backward pass what to gather."""

_LEFT_ON_PARAMETERS = (
    *("_hp_mapping", "_dp_group", "_index_in_param_group", "_zero_optimizer", "grad_accum", "param_idx_in_group"),
    *("get_full_hp_param", "get_full_hp_grad", "set_full_hp_param", "set_full_hp_grad", "load_hp_checkpoint_state"),
)


def start_communication(deepspeed: Any) -> None:
    """On the process group that exists. On the CPU it would first compile an extension that only inference uses."""
    probed = vars(deepspeed.ops).get("__compatible_ops__")
    vars(deepspeed.ops)["__compatible_ops__"] = {}
    try:
        deepspeed.init_distributed(verbose=False)
    finally:
        del vars(deepspeed.ops)["__compatible_ops__"]
        vars(deepspeed.ops).update({} if probed is None else {"__compatible_ops__": probed})


def master_share(zero: Any, parameter: Any) -> tuple[int, Tensor] | None:
    """Where this rank's share starts in the flattened parameter, and a view of its float32 copy, with any padding."""
    if hasattr(parameter, "ds_tensor"):
        group, offset, length = zero.grad_position[zero.get_param_id(parameter)]
        start = length * parameter.ds_zero_partition_rank
        return start, zero.fp32_partitioned_groups_flat[group].detach()[offset : offset + length]
    mapping = parameter._hp_mapping
    return mapping and (mapping.lp_fragment_address.start, mapping.hp_fragment.detach())


def gradient_shares(zero: Any, parameters: list[Any]) -> list[Tensor]:
    """The averaged gradient of each share, between an update's last backward pass and its step."""
    if not parameters or hasattr(parameters[0], "ds_tensor"):
        return [zero._get_fp32_grad_state_partition(parameter, False)[0] for parameter in parameters]
    places = [(p._hp_mapping.param_group_index, p._hp_mapping.hp_fragment_address) for p in parameters]
    if zero.cpu_offload:
        zero._wait_for_offload_copies()
        flat = zero.single_partition_of_fp32_groups
        return [flat[group].grad[place.start : place.start + place.numel] for group, place in places]
    by_start = {
        group: dict(zip(accumulate((piece.numel() for piece in pieces), initial=0), pieces, strict=False))
        for group, pieces in zero.averaged_gradients.items()
    }
    return [by_start[group][place.start].reshape(-1) for group, place in places]


@contextmanager
def keeping_gradients_local(engine: Any) -> Iterator[None]:
    """Backward adds to ``grad``, and sends nothing. The public context sends on leaving, even after an error."""
    engine.inside_no_sync_ctxt = engine.optimizer._coalesce_grad_reduction = True
    try:
        yield
    finally:
        engine.inside_no_sync_ctxt = engine.optimizer._coalesce_grad_reduction = False


@contextmanager
def one_backward_pass(engine: Any, loss: Tensor) -> Iterator[None]:
    """The engine expects exactly one for each forward pass. A loop may pair them in any other way."""
    engine.optimizer.clear_backward_seen_flag()
    begin = vars(engine)["_backward_prologue"] = cache(engine._backward_prologue)
    try:
        with loss.register_hook(lambda _: begin()) if loss.requires_grad else nullcontext():
            yield
    finally:
        del vars(engine)["_backward_prologue"]


def let_gradients_pass(engine: Any) -> None:
    """An engine without an optimizer refuses a backward pass, which may be only on its way to another module."""
    vars(engine)["_backward_prologue"] = lambda: None


def release_gathered_parameters(engine: Any) -> None:
    """Under stage 3. The public ``empty_partition_cache`` also runs the garbage collector."""
    getattr(engine.optimizer, "parameter_offload", engine.optimizer).partition_all_parameters()


def forget_engine(module: nn.Module) -> None:
    """What ``destroy`` leaves on the layers would tie them to that engine, even under the next."""
    for layer in module.modules():
        for name in ("pre_bwd_fn", "post_bwd_fn", "_external_params", *PASS_COUNTERS):
            vars(layer).pop(name, None)


def forget_parameters(parameters: Iterable[Tensor]) -> None:
    """After stage 1 or 2: out of the flat buffer, and without attributes that cannot be pickled."""
    for parameter in parameters:
        parameter.data, parameter.grad = parameter.data.clone(), None
        for name in _LEFT_ON_PARAMETERS:
            vars(parameter).pop(name, None)


def is_pipeline(module: nn.Module) -> bool:
    from deepspeed.pipe import PipelineModule

    return any(isinstance(part, PipelineModule) for part in module.modules())
