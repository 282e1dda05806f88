"""Plugins with one plausible mistake each, and what the kit must tell their authors."""

from contextlib import nullcontext

import torch
from inexact_plugins import LocalSGD
from torch import nn

import torchere as pl
from torchere.plugins import HalfPrecision, NativeMixedPrecisionPlugin
from torchere.strategies import DDPStrategy, SingleDeviceStrategy
from torchere.strategies.zero1 import ZeroRedundancyStrategy

from user_plugins import AllReduce, RoundedInputs

IN_ONE_PROCESS, ON_RANKS = {}, {}


def breaks(promise, message, **trainer_arguments):
    def note(plugin):
        cases = ON_RANKS if issubclass(plugin, pl.strategies.DistributedStrategy) else IN_ONE_PROCESS
        cases[plugin.__name__] = (plugin, promise, message, trainer_arguments)
        return plugin

    return note


# Accelerators


@breaks("resume", "resumed run and an unbroken.*accelerator's random state")
class ForgetsTheRandomState(pl.accelerators.CPUAccelerator):
    def set_random_state(self, state):
        pass


@breaks("teardown", "matmul precision was highest and is high.*Undo that in teardown")
class LeavesItsSetting(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        torch.set_float32_matmul_precision("high")


# Precisions


class LossScaling(pl.PrecisionPlugin):
    """Dynamic loss scaling, written by hand. It is right, and its subclasses are not."""

    dtype, scales_loss = torch.float16, True
    scale, is_unscaled = 1024.0, False

    def forward_context(self):
        return torch.autocast("cpu", self.dtype)

    def backward(self, loss, differentiate):
        differentiate(loss * self.scale)

    def unscale(self, optimizer):
        for gradient in () if self.is_unscaled else self.gradients(optimizer):
            gradient.div_(self.scale)
        self.is_unscaled = True

    def has_overflowed(self, optimizer):
        return not all(gradient.isfinite().all() for gradient in self.gradients(optimizer))

    def optimizer_step(self, optimizer, step):
        self.unscale(optimizer)
        self.is_unscaled = False
        if self.has_overflowed(optimizer):
            self.scale /= 2
            return False
        step()
        return True

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state_dict):
        self.scale = state_dict["scale"]


@breaks("weights", "plain loop's differ by.*unscaled gradients")
class NeverUnscales(pl.PrecisionPlugin):
    def backward(self, loss, differentiate):
        differentiate(loss * 2)


@breaks("clipping", "must set scales_loss, and remove the scale in unscale")
class ClipsBeforeUnscaling(LossScaling):
    scales_loss = False


@breaks("clipping", "once however often that is called")
class UnscalesAtEveryCall(NativeMixedPrecisionPlugin):
    def backward(self, loss, differentiate):
        differentiate(loss * 64)

    def unscale(self, optimizer):
        for gradient in self.gradients(optimizer):
            gradient.div_(64)

    def optimizer_step(self, optimizer, step):
        return pl.PrecisionPlugin.optimizer_step(self, optimizer, step)


@breaks("overflow", "held inf, and the weights changed.*must not call step")
class NeverSkips(NativeMixedPrecisionPlugin):
    def optimizer_step(self, optimizer, step):
        if not super().optimizer_step(optimizer, step):
            step()
        return True


@breaks("overflow", "held nan, and the weights changed")
class LooksOnlyForInfinity(LossScaling):
    def has_overflowed(self, optimizer):
        return any(gradient.isinf().any() for gradient in self.gradients(optimizer))


@breaks("overflow", "in any parameter group")
class LooksOnlyAtTheFirstGroup(LossScaling):
    def has_overflowed(self, optimizer):
        return not all(parameter.grad.isfinite().all() for parameter in optimizer.param_groups[0]["params"])


@breaks("overflow", "stepped 10 times, where 8 .* must return False")
class HidesItsSkips(LossScaling):
    def optimizer_step(self, optimizer, step):
        super().optimizer_step(optimizer, step)
        return True


@breaks("overflow", "unscale by the scale that backward used")
class KeepsMultiplyingByTheFirstScale(LossScaling):
    def backward(self, loss, differentiate):
        differentiate(loss * LossScaling.scale)


@breaks("schedule", "stepped 0 times in 10 updates.*must return True")
class ReturnsWhatStepReturns(pl.PrecisionPlugin):
    def optimizer_step(self, optimizer, step):
        return step()


@breaks("resume", "the scaled loss was.*Keep the loss scale")
class LosesItsScale(LossScaling):
    def state_dict(self):
        return {}


@breaks("dtype", "did not compute in .*bfloat16, but in torch.float32")
class NeverEntersAutocast(pl.PrecisionPlugin):
    dtype = torch.bfloat16


@breaks("dtype", "validation_step did not compute in.*Override forward_context")
class ValidatesOutsideAutocast(RoundedInputs):
    def val_step_context(self):
        return nullcontext()


@breaks("dtype", "made floats of the batch's integers")
class CastsLabelsToo(HalfPrecision):
    def convert_input(self, batch):
        return [tensor.to(self.dtype) for tensor in batch]


@breaks("tied", "shared one parameter now have one each")
class BuildsNewParameters(pl.plugins.DoublePrecision):
    def convert_module(self, module):
        for layer in module.modules():
            for name, parameter in layer.named_parameters(recurse=False):
                setattr(layer, name, nn.Parameter(parameter.double(), parameter.requires_grad))


@breaks("frozen", "became trainable. Keep requires_grad")
class ThawsWhatItConverts(pl.plugins.DoublePrecision):
    def convert_module(self, module):
        super().convert_module(module.requires_grad_())


@breaks("learning", "the new weights reach the module")
class NeverCopiesItsMastersBack(pl.PrecisionPlugin):
    def connect(self, module, optimizers):
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["params"] = [weight.detach().clone() for weight in group["params"]]
        return optimizers


# Training types of one process


@breaks("accumulation", "must add to the earlier ones' gradients")
class ForgetsEarlierGradients(SingleDeviceStrategy):
    def accumulate(self, loss, backward):
        pass


@breaks("clipping", "one norm over all parameters")
class ClipsEachTensor(SingleDeviceStrategy):
    def clip_grad_norm(self, optimizer, parameters, max_norm):
        for parameter in parameters:
            super().clip_grad_norm(optimizer, [parameter], max_norm)


@breaks("clipping", "clip_grad_value must clip")
class ClipsValuesFromAboveOnly(SingleDeviceStrategy):
    def clip_grad_value(self, optimizer, parameters, limit):
        for gradient in self.named_gradients().values():
            gradient.clamp_(max=limit)


@breaks("unused", "used by one rank in one batch")
class ZeroesGradientsInPlace(SingleDeviceStrategy):
    def zero_grad(self, optimizer):
        optimizer.zero_grad(set_to_none=False)


@breaks("evaluation", "saw 10 of 14 samples.*runs the whole batch")
class DropsTheOddSample(SingleDeviceStrategy):
    def run_step(self, step, args):
        batch, *indices = args
        return super().run_step(step, ([part[: len(part) // 2 * 2] for part in batch], *indices))


@breaks("clipping", "only those above the limit")
class ScalesSmallGradientsUp(SingleDeviceStrategy):
    def clip_grad_norm(self, optimizer, parameters, max_norm):
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        self.scale_gradients(optimizer, gradients, max_norm / nn.utils.get_total_norm(gradients).item())


@breaks("manual", "only on the optimizer that they are given")
class ClipsTheWholeModule(SingleDeviceStrategy):
    def clip_grad_norm(self, optimizer, parameters, max_norm):
        super().clip_grad_norm(optimizer, self.module.parameters(), max_norm)


@breaks("manual", "closure of optimizer.step was not called")
class DropsTheClosure(SingleDeviceStrategy):
    def optimizer_step(self, optimizer, closure=None, **kwargs):
        return optimizer.step()


@breaks("steps", "validation_step ran with module.training=True")
class EvaluatesInTrainingMode(SingleDeviceStrategy):
    def run_step(self, step, args):
        self.module.train()
        return super().run_step(step, args)


@breaks("steps", "drew the same random numbers")
class RewindsTheGenerator(SingleDeviceStrategy):
    def run_step(self, step, args):
        with torch.random.fork_rng(devices=[]):
            return super().run_step(step, args)


@breaks("steps", "must pass the output to step.end")
class SkipsTheStepsEnd(SingleDeviceStrategy):
    def run_step(self, step, args):
        return step.call(*args)


# Training types of several ranks


class Averaging(pl.strategies.DistributedStrategy):
    """Averages the gradients of ``averaged``, with zeros for any that this rank lacks."""

    def synchronize(self, loss, backward, votes):
        if loss is not None:
            backward(loss)
        for parameter in self.averaged():
            parameter.grad = self.reduce(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        return self.agree(votes)


@breaks("frozen", "A frozen parameter went from 1 to 0.*Leave its gradient None")
class ZerosForFrozen(Averaging):
    def averaged(self):
        return self.module.parameters()


@breaks("unused", "no step uses went from 1 to 0.*leave it None")
class ZerosForUnused(Averaging):
    def averaged(self):
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]


@breaks("unused", "in rare.*for which any rank has a gradient")
class AsksRankZeroWhatIsUsed(Averaging):
    def averaged(self):
        is_used = self.broadcast([parameter.grad is not None for parameter in self.module.parameters()])
        return [parameter for parameter, used in zip(self.module.parameters(), is_used, strict=True) if used]


@breaks("unused", "in thawed.*unfrozen during the run")
class RemembersWhatWasTrainable(Averaging):
    def wrap(self, optimizers):
        self.trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        return optimizers

    def averaged(self):
        users = self.agree([parameter.grad is not None for parameter in self.trainable])
        return [parameter for parameter, count in zip(self.trainable, users, strict=True) if count]


@breaks("weights", "the mean of all ranks' unscaled gradients")
class Sums(AllReduce):
    def synchronize(self, loss, backward, votes):
        sums = super().synchronize(loss, backward, votes)
        for gradient in self.named_gradients().values():
            gradient.mul_(self.world_size)
        return sums


@breaks("weights", "A rank whose loss is None counts in that mean")
class AveragesOverBusyRanks(AllReduce):
    def synchronize(self, loss, backward, votes):
        (busy,) = self.agree([loss is not None])
        sums = super().synchronize(loss, backward, votes)
        for gradient in self.named_gradients().values():
            gradient.mul_(self.world_size / busy)
        return sums


@breaks("accumulation", "a rank whose last loss is None must still send those")
class IdleRankDropsItsGradients(AllReduce):
    def synchronize(self, loss, backward, votes):
        if loss is None:
            self.module.zero_grad()
        return super().synchronize(loss, backward, votes)


@breaks("accumulation", "loss weights that half precision cannot")
class CompressesTheVotes(AllReduce):
    def synchronize(self, loss, backward, votes):
        return super().synchronize(loss, backward, torch.tensor(votes).bfloat16().tolist())


@breaks("manual", "Averaging again must leave the first pass's gradients as they are")
class DividesTheLossAndSums(Sums):
    def accumulate(self, loss, backward):
        super().accumulate(loss, lambda loss: backward(loss / self.world_size))

    def synchronize(self, loss, backward, votes):
        return super().synchronize(loss, lambda loss: backward(loss / self.world_size), votes)


@breaks("start", "Ranks 0 and 1 differ.*copy_module_state must give")
class NeverBroadcasts(AllReduce):
    def copy_module_state(self, src=0, parameters=True):
        pass


@breaks("start", "in a buffer.*and buffers")
class ForgetsTheBuffers(AllReduce):
    def shared_buffers(self):
        return []


@breaks("replicas", "Every rank must apply the same gradients")
class ReducesToRankZeroOnly(AllReduce):
    def reduce(self, tensor, group=None, reduce_op="mean"):
        reduced = super().reduce(tensor, group, reduce_op)
        return reduced if self.is_global_zero else tensor


@breaks("collectives", r"reduce\(reduce_op='sum'\) returned \[1.5\] and not \[3.0\]")
class ReduceIgnoresItsOp(AllReduce):
    def reduce(self, tensor, group=None, reduce_op="mean"):
        return super().reduce(tensor, group)


@breaks("collectives", r"broadcast\(src=1\) returned")
class BroadcastIgnoresItsSource(AllReduce):
    def broadcast(self, obj, src=0):
        return super().broadcast(obj)


@breaks("clipping", "one norm over all parameters and shards")
class ClipsByItsShardsNorm(pl.strategies.DDPShardedStrategy):
    clip_grad_norm = SingleDeviceStrategy.clip_grad_norm


@breaks("overflow", "stepped while another skipped.*agree_on_overflow", precision="16-mixed")
class SkipsOnOneRank(AllReduce):
    """Like a sharded training type, in which only a gradient's owner sees it overflow."""

    def agree_on_overflow(self, parameters):
        for parameter in parameters:
            if parameter.grad is not None and not self.is_global_zero:
                parameter.grad.nan_to_num_(0, 0, 0)


@breaks("resume", "every rank's share from optimizer_state")
class SavesRankZerosShard(ZeroRedundancyStrategy):
    def optimizer_state(self, optimizer):
        return torch.optim.Optimizer.state_dict(optimizer)


@breaks("resume", "Return all of the plugin's own state from state_dict")
class LosesItsStepCount(LocalSGD):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict | {"steps": 0})


@breaks("collectives", r"gather_on_rank_zero returned \[2.0, 1.0\]")
class GathersInAnyOrder(DDPStrategy):
    def gather_on_rank_zero(self, obj):
        gathered = super().gather_on_rank_zero(obj)
        return gathered and gathered[::-1]
