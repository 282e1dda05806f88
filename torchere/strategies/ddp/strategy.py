"""Distributed data parallelism on torch's DistributedDataParallel."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchere import argument_checks as check
from torchere.distributed import collective_log
from torchere.distributed.autograd_graph import leaves_of
from torchere.errors import ConfigurationError, warn
from torchere.internals.autograd import gradient_order
from torchere.internals.ddp import fix_buckets, has_averaged_all_gradients, remove_gradient_hooks, show_to_compiler
from torchere.plugins.environments import ClusterEnvironment
from torchere.plugins.io import CheckpointIO
from torchere.registry import Registry
from torchere.strategies.base import Backward, Step
from torchere.strategies.ddp.options import checked_options
from torchere.strategies.ddp.random_steps import RandomSteps
from torchere.strategies.ddp.wrapper import LossWrapper
from torchere.strategies.distributed import DistributedStrategy
from torchere.strategies.launchers import Launcher
from torchere.strategies.parameter_checks import refuse_lazy, sparse_parameters, warn_of_outsiders
from torchere.strategies.shared_state.gradients import average_gradients, trainable
from torchere.strategies.shared_state.parameters import listed

_NOTHING = nullcontext()
_REQUIRES_GRAD = attrgetter("requires_grad")
_SHAPE_AND_TYPE = attrgetter("shape", "dtype")


class DDPStrategy(DistributedStrategy):
    """One process for each device, each with the whole model; gradients are averaged during backward.

    ``ddp_comm_hook``, wrapped by ``ddp_comm_wrapper``, is registered with ``ddp_comm_state``. Other keywords
    go to ``DistributedDataParallel``.

    Steps run on the plain module, and only the loss passes through DDP, just before the backward pass that
    synchronises. So evaluation, skipped batches and manual optimisation start no collective by surprise.
    """

    strategy_name = "ddp"

    def __init__(
        self,
        parallel_devices: Iterable[torch.device | str] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        process_group_backend: str | None = None,
        timeout: timedelta = timedelta(minutes=30),
        launcher: Launcher | str | None = None,
        start_method: str | None = None,
        ddp_comm_state: Any = None,
        ddp_comm_hook: Callable[..., Any] | None = None,
        ddp_comm_wrapper: Callable[..., Any] | None = None,
        **ddp_kwargs: Any,
    ) -> None:
        super().__init__(
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            process_group_backend,
            timeout,
            launcher,
            start_method,
        )
        check.function(self, "ddp_comm_hook", ddp_comm_hook, optional=True)
        check.function(self, "ddp_comm_wrapper", ddp_comm_wrapper, optional=True)
        if ddp_comm_hook is None and (ddp_comm_wrapper or ddp_comm_state is not None):
            raise ConfigurationError("ddp_comm_wrapper and ddp_comm_state need a ddp_comm_hook.")
        # Without views, DDP would keep every gradient twice.
        self.ddp_kwargs: dict[str, Any] = {"gradient_as_bucket_view": True} | checked_options(self, ddp_kwargs)
        self.ddp_comm_state = ddp_comm_state
        self.ddp_comm_hook = ddp_comm_hook
        self.ddp_comm_wrapper = ddp_comm_wrapper
        self._ddp: Any = None
        self._latest_module: int | None = None  # Its id.

    @classmethod
    def register_strategies(cls, registry: Registry) -> None:
        registry.register("ddp", cls)
        registry.register("ddp_spawn", cls, "ddp, with ranks started by spawning", launcher="spawn")
        registry.register("ddp_fork", cls, "ddp, with ranks started by forking, for notebooks", launcher="fork")
        registry.alias("ddp_notebook", "ddp_fork")
        for allowed, steps in ((True, "steps may"), (False, "no step may")):
            suffix, options = f"find_unused_parameters_{str(allowed).lower()}", {"find_unused_parameters": allowed}
            for base, method in {"ddp": "popen", "ddp_spawn": "spawn", "ddp_fork": "fork"}.items():
                summary = f"{base}, where {steps} leave parameters unused"
                registry.register(f"{base}_{suffix}", cls, summary, False, start_method=method, **options)
            registry.alias(f"ddp_notebook_{suffix}", f"ddp_fork_{suffix}")

    def check_optimizer(self, optimizer: Optimizer) -> None:
        if self.world_size > 1:
            warn_of_outsiders(self.module, optimizer)

    def wrap(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        refuse_lazy(self.module, self.strategy_name)
        if self._latest_module not in (None, id(self.module)) and getattr(self.ddp_comm_state, "iter", None):
            warn(
                f"The {type(self.ddp_comm_state).__name__} of this {type(self).__name__} has counted the steps of "
                "another model, and may hold its residuals. Build a new state and strategy for each model."
            )
        self._latest_module = id(self.module)
        shared = self._shared_parameters
        shared.optimizers.update(optimizers)
        if shared.have_changed():
            shared.share_new(0)
        self._at_first = set(shared.by_name.values())
        self._options = self.ddp_kwargs
        self._random_steps = RandomSteps(self.root_device, shared)
        self._build_wrapper({name: p for name, p in shared.by_name.items() if p.requires_grad})
        return optimizers

    def adopt_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self._shared_parameters.optimizers.add(optimizer)
        return optimizer

    def _build_wrapper(self, trained: dict[str, nn.Parameter], order: Sequence[str] = ()) -> None:
        shared, sparse = self._shared_parameters, sparse_parameters(self.module)
        self._trained, self._version = set(trained.values()), shared.version
        self._untrained = [parameter for parameter in shared.by_name.values() if parameter not in self._trained]
        self._sparse = [parameter for parameter in trained.values() if parameter in sparse]
        dense = {name: parameter for name, parameter in trained.items() if parameter not in sparse}
        self._shapes = list(map(_SHAPE_AND_TYPE, dense.values()))
        with trainable(dense.values()):  # DDP leaves out those that are frozen now, as by toggle_optimizer.
            self._wrapper = LossWrapper(self.module, self.root_device, dense, order)
            self.model = self._ddp = ddp = DistributedDataParallel(self._wrapper, **self._options)
        self._shares_buffers, ddp.broadcast_buffers = ddp.broadcast_buffers, False
        if hook := self.ddp_comm_hook:
            ddp.register_comm_hook(self.ddp_comm_state, self.ddp_comm_wrapper(hook) if self.ddp_comm_wrapper else hook)
        # A hook may compress the votes, and on a GPU the host would have to wait to read them.
        self._sends_votes_with_gradients = hook is None and self.root_device.type == "cpu"
        self._must_record_graph = ddp.static_graph
        self._must_fix_buckets = self.world_size > 2 and not (ddp.static_graph or ddp.find_unused_parameters)

    def _fix_buckets(self, loss: Tensor | None) -> None:
        """On more than two ranks, the order of a sum depends on the gradient's place in its bucket.

        DDP has other buckets for its first pass than for the rest, so a resumed run would round otherwise. Here they
        get their final layout, by the order in which rank 0's gradients appear, before that pass.
        """
        self._must_fix_buckets = False
        shared = self._shared_parameters
        if self.agree([shared.version != self._version or shared.have_changed()])[0]:  # DDP is about to be built anew.
            return
        names: dict[Tensor, str] = {parameter: name for name, parameter in shared.by_name.items()}
        order = [] if loss is None else [names[leaf] for leaf in gradient_order(loss) if leaf in names]
        remove_gradient_hooks(self._ddp)
        self._options = self._options | {"init_sync": False}
        trained = {name: parameter for name, parameter in shared.by_name.items() if parameter in self._trained}
        self._build_wrapper(trained, self.broadcast(order))
        with trainable(trained.values()):
            fix_buckets(self._ddp)
        self._must_fix_buckets = False

    def run_step(self, step: Step, args: tuple[Any, ...]) -> Any:
        if step.name == "training_step" and not self._is_uneven:
            self._shared_parameters.share_before_step()
        # torch.compile then cuts its graphs at DDP's buckets, so that sending gradients overlaps backward.
        show_to_compiler(self._ddp)
        try:
            return super().run_step(step, args)
        finally:
            show_to_compiler(None)

    def accumulate(self, loss: Tensor | None, backward: Backward) -> None:
        if self._must_record_graph:  # Its first backward pass must synchronise. Averaging twice is harmless.
            self.synchronize(loss, backward, ())
        else:
            super().accumulate(loss, backward)

    def synchronize(self, loss: Tensor | None, backward: Backward, votes: Sequence[float]) -> Sequence[float]:
        """A change of the module is one more vote. So all ranks follow it together, even if only one has seen it."""
        if self._must_fix_buckets:
            self._fix_buckets(loss)
        shared, buffers = self._shared_parameters, self._shared_buffers
        is_rebuilt = shared.version != self._version or shared.have_changed()
        gone, joining = self._gone(is_rebuilt), self._joining(loss if is_rebuilt else None)
        new_parameters = bool(is_rebuilt or gone or joining)
        new_buffers = self._shares_buffers and buffers.have_changed()
        without_gradient = [parameter for parameter in gone if parameter.grad is None]
        *sums, any_change = self._average(loss, backward, gone, (*votes, new_parameters or new_buffers))
        if any_change:
            new_parameters, new_buffers = map(bool, self.agree([new_parameters, new_buffers]))
        if new_parameters:
            self._follow_parameters(joining, without_gradient, has_loss=loss is not None)
        elif self._sparse:
            average_gradients(self._sparse)
        if self._shares_buffers:
            buffers.copy_from(0, new_buffers)
        return sums

    def _average(
        self, loss: Tensor | None, backward: Backward, gone: list[nn.Parameter], votes: Sequence[float]
    ) -> Sequence[float]:
        ddp, wrapper = self._ddp, self._wrapper
        if list(map(_SHAPE_AND_TYPE, wrapper.averaged.values())) != self._shapes:
            raise self._reshaped_parameters()
        self._must_record_graph = False
        is_sent = self._sends_votes_with_gradients and wrapper.carry(votes)
        touches_all = loss is None and (ddp.static_graph or not ddp.find_unused_parameters)
        with trainable(gone) if gone else _NOTHING:
            if loss is None or gone:
                loss = wrapper.touching(loss, wrapper.averaged.values() if touches_all else gone)
            collective_log.note("averaging gradients")
            backward(ddp(loss))
        if not has_averaged_all_gradients(ddp):
            raise self._unused_parameters(loss)
        return wrapper.sums(self.world_size)[: len(votes)] if is_sent else self.agree(votes)

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        step: Callable[..., Any] = partial(super().optimizer_step, optimizer, **kwargs)
        return step(closure) if self._ddp is None else self._random_steps.step(optimizer, step, closure)

    # Following changes of the module

    def _gone(self, is_rebuilt: bool) -> list[nn.Parameter]:
        """Those that DDP would wait for in vain, because they have been frozen or removed."""
        averaged = self._wrapper.averaged.values()
        if self._ddp.find_unused_parameters or (not is_rebuilt and all(map(_REQUIRES_GRAD, averaged))):
            return []
        present = set(self.module.parameters())
        return [parameter for parameter in averaged if not parameter.requires_grad or parameter not in present]

    def _joining(self, loss: Tensor | None) -> set[Tensor]:
        """Those that DDP must average from now on. A new layer that a callback trains by itself is not among them."""
        waiting: set[Tensor] = set(filter(_REQUIRES_GRAD, self._untrained))
        if loss is not None:
            waiting.update(p for p in self.module.parameters() if p.requires_grad and p not in self._trained)
        if not waiting:
            return waiting
        reached = () if loss is None else leaves_of(loss)
        shared = self._shared_parameters
        return waiting & {*self._at_first, *shared.optimized(), *reached}

    def _follow_parameters(self, joining: set[Tensor], without_gradient: list[nn.Parameter], has_loss: bool) -> None:
        """After the backward pass in which a rank noticed a change: finish its gradients, and build DDP anew."""
        shared, before = self._shared_parameters, self._wrapper.averaged
        shared.share_after_step()
        unused = set(without_gradient)
        own = (
            {name for name, parameter in shared.by_name.items() if parameter in joining},
            {name for name, parameter in before.items() if parameter in unused},
            has_loss,
        )
        of_ranks = self.gather_objects(own, "following a change of the parameters")
        joined = set().union(*(names for names, _, _ in of_ranks))
        # A rank without a loss may not have run the step that froze a parameter.
        lists = [names for _, names, has_loss in of_ranks if has_loss] or [names for _, names, _ in of_ranks]
        for name in set.intersection(*lists):
            before[name].grad = None
        trained = {name: p for name, p in shared.by_name.items() if p in self._trained or name in joined}
        averaged = set(before.values())
        average_gradients([parameter for parameter in trained.values() if parameter not in averaged])
        is_idle = any(parameter.grad is None or not parameter.requires_grad for parameter in trained.values())
        self._options = self._options | {"init_sync": False}
        if self.agree([is_idle])[0]:
            self._options |= {"find_unused_parameters": True, "static_graph": False}
        remove_gradient_hooks(self._ddp)
        self._build_wrapper(trained)

    def _reshaped_parameters(self) -> ConfigurationError:
        averaged = zip(self._wrapper.averaged.items(), self._shapes, strict=True)
        names = [name for (name, parameter), before in averaged if _SHAPE_AND_TYPE(parameter) != before]
        return ConfigurationError(
            f"The shape or dtype of {listed(names)} was changed in place, which strategy={self.strategy_name!r} cannot "
            "follow. Assign a new nn.Parameter instead, and give it to the optimizer with add_param_group."
        )

    def _unused_parameters(self, loss: Tensor) -> ConfigurationError:
        return ConfigurationError(
            f"These parameters got no gradient in this step: {listed(self._wrapper.unreached_by(loss))}. "
            "If that is intended, freeze them with requires_grad_(False), or use "
            + (
                'strategy="ddp_find_unused_parameters_true".'
                if type(self) is DDPStrategy
                else f"strategy={type(self).__name__}(find_unused_parameters=True)."
            )
        )

    def teardown(self) -> None:
        if self._ddp is not None:
            remove_gradient_hooks(self._ddp)  # A traceback may keep the wrapper alive into the next run.
            self._ddp = None
            del self._wrapper, self._trained, self._untrained, self._sparse, self._at_first, self._random_steps
        super().teardown()
