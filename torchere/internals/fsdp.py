"""The private state of modules that torch's ``fully_shard`` has sharded."""

from typing import Any


def set_precision_policy(unit: Any, policy: Any) -> None:
    """Give a resharded unit another ``MixedPrecisionPolicy``. FSDP's public interface sets one only once."""
    group = unit._get_fsdp_state()._fsdp_param_group
    group.mp_policy = policy
    for parameter in group.fsdp_params:
        parameter.all_gather_outputs = []  # They are made again, in the new type.
        vars(parameter).pop("_unsharded_param", None)
    group._init_mp_dtypes()
    if group._orig_dtype is None:  # All are frozen. If a hook thaws them, their gradients must be cast back too.
        group._orig_dtype, group._reduce_dtype = group.fsdp_params[0].orig_dtype, policy.reduce_dtype


def shards_by_gathered(unit: Any) -> dict[Any, Any]:
    """For each whole parameter that the unit has gathered so far, its shard. A graph holds only the former."""
    parameters = (parameter for group in _groups_of(unit) for parameter in group.fsdp_params)
    return {p._unsharded_param: p.sharded_param for p in parameters if hasattr(p, "_unsharded_param")}


def shard_copy_stream(root: Any) -> Any:
    """The stream on which FSDP reads the shards that it is about to gather. It has no public way to wait for that."""
    return root._get_fsdp_state()._comm_ctx.all_gather_copy_in_stream


def loading_hook_ids(module: Any) -> set[int]:
    """The ids of the hooks that FSDP runs around ``load_state_dict``. They do not look at the values."""
    groups = [group for unit in module.modules() if hasattr(unit, "_get_fsdp_state") for group in _groups_of(unit)]
    before = (handle for group in groups for handle in group._module_to_pre_load_state_dict_hook_handle.values())
    after = (parameter._post_load_hook_handle for group in groups for parameter in group.fsdp_params)
    return {handle.id for handle in (*before, *after)}


def _groups_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    return list(getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]))
