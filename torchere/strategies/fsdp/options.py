"""Checking FSDPStrategy's arguments, which torch would see only once the ranks have started."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from torchere import argument_checks as check


def checked_policy(owner: object, name: str, policy: Any) -> Any:
    if policy is None:
        return None
    if callable(policy) and not isinstance(policy, (type, nn.Module)):
        try:
            inspect.signature(policy).bind(nn.Identity())
        except TypeError:
            check.reject(owner, name, policy, "give a function of one argument, the submodule, or a set of classes.")
        return policy
    classes = policy if isinstance(policy, Collection) else [policy]
    if not all(isinstance(cls, type) for cls in classes):
        check.reject(owner, name, policy, "give a class of submodule, a set of such classes, or a function of one.")
    return policy


def checked_shard_options(owner: object, options: Any, cpu_offload: bool) -> dict[str, Any]:
    given = dict(check.instance(owner, "shard_options", options, Mapping, "a dict", optional=True) or {})
    if not given:
        return given
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    known = [name for name in inspect.signature(fully_shard).parameters if name not in ("module", "mesh")]
    if unknown := given.keys() - known:
        check.reject(owner, "shard_options", given, f"leave out {min(unknown)}. It takes {', '.join(known)}.")
    for name, kind in (("mp_policy", MixedPrecisionPolicy), ("offload_policy", OffloadPolicy)):
        if name in given:
            check.instance(owner, f"shard_options[{name!r}]", given[name], kind, f"a {kind.__name__}")
    resharding = given.get("reshard_after_forward")
    check.instance(owner, "shard_options['reshard_after_forward']", resharding, int, "a bool or an int", optional=True)
    if cpu_offload and not isinstance(given.get("offload_policy", CPUOffloadPolicy()), CPUOffloadPolicy):
        check.reject(owner, "cpu_offload", True, "the offload_policy in shard_options says otherwise. Pass only one.")
    return given


def checked_size(owner: object, name: str, size: Any, words: tuple[str | None, ...]) -> Any:
    """A number of ranks, or one of ``words``."""
    if isinstance(size, str) and size not in words:
        check.reject(owner, name, size, f'give a number of ranks, or "{words[0]}".')
    return size if size in words else check.whole_number(owner, name, size, least=1)
