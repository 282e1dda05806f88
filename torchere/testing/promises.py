"""The promises. Each function returns how a set-up broke its promise and what to mend, or None."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from torchere.errors import ConfigurationError
from torchere.testing.problem import EPOCHS, LOSS_FACTOR, OVERFLOWS, ROUNDS, Plan, Problem, samples
from torchere.testing.runs import Fit, Runs

_UPDATES = ROUNDS * EPOCHS
_MANUAL_WITH_CLIPPING = Plan(is_manual=True, clipping=("norm", "value"))
_UNUSED_WITH_ACCUMULATION = Plan(epochs=1, accumulate=3, has_unused=True)
_NEVER_TRAINED = ("frozen", "unused")  # The promises of these names look at them.


def learning(runs: Runs) -> str | None:
    def loss_of(model: Problem) -> float:
        with torch.no_grad():
            return model.eval().loss(samples(runs.ranks)).item() / LOSS_FACTOR

    before = loss_of(Problem())
    if (after := loss_of(runs.plain.model)) < 0.9 * before:
        return None
    # SGD's learning rate does not suit an algorithm that changes the gradients' size, as sending only signs does.
    if loss_of(runs.fit(Plan(is_random=True)).model) < 0.9 * before:
        return None
    return (
        f"In {_UPDATES} updates the loss went from {before:.3g} to {after:.3g}. Check that the gradients reach the "
        "optimizer, that optimizer_step steps it, and that the new weights reach the module"
    )


def teardown(runs: Runs) -> str | None:
    left = runs.plain.left_behind
    return f"After fit, {'; '.join(left)}. Undo that in teardown, and call the base class's" if left else None


def dtype(runs: Runs) -> str | None:
    for notes in (*runs.plain.notes, *runs.evaluation.notes):
        if notes.converted_integers:
            return f"The plugin made floats of {notes.converted_integers}. Convert only floating-point tensors"
        for step, seen in notes.dtypes.items():
            if seen != runs.precision.dtype:
                return (
                    f"{step} did not compute in the precision plugin's dtype, {runs.precision.dtype}, but in {seen}. "
                    "Override forward_context, which serves all four steps, and enter step.context in any other thread"
                )
    return None


def steps(runs: Runs) -> str | None:
    for notes in (*runs.plain.notes, *runs.evaluation.notes):
        for step, (is_training, has_gradients) in notes.modes.items():
            if not is_training == has_gradients == (step == "training_step"):
                return (
                    f"{step} ran with module.training={is_training} and torch.is_grad_enabled()={has_gradients}. Leave "
                    "both as the Trainer has set them, also in replicas and other threads"
                )
    if len(set(runs.plain.notes[0].draws)) < _UPDATES:
        return "Training steps drew the same random numbers, so dropout would repeat. Do not seed or rewind a generator"
    if "validation_step_end" not in runs.plain.notes[0].has_called:
        return "The module's validation_step_end was not called. run_step must pass the output to step.end, if any"
    return None


def collectives(runs: Runs) -> str | None:
    wrong = next(filter(None, (notes.wrong_collective for notes in runs.plain.notes)), None)
    return wrong and f"{wrong}. Users' metrics and the Trainer's decisions depend on it"


def start(runs: Runs) -> str | None:
    return _advise(
        _ranks_differ(runs, slice(1)),
        "They were built differently, so copy_module_state must give all of them rank 0's parameters, frozen ones "
        "included, and buffers",
    )


def replicas(runs: Runs) -> str | None:
    return _advise(
        _ranks_differ(runs, slice(1, None)),
        "Every rank must apply the same gradients, and copy_module_state must copy the buffers",
    )


def weights(runs: Runs) -> str | None:
    return _advise(
        _against_plain_loop(runs, runs.plain),
        "The optimizer must step once, at the scheduler's rate, on the mean of all ranks' unscaled gradients. A rank "
        "whose loss is None counts in that mean as zeros, and synchronize returns the sums of the votes",
    )


def schedule(runs: Runs) -> str | None:
    if wrong := {notes.scheduler_steps for notes in runs.plain.notes} - {_UPDATES}:
        return (
            f"The scheduler stepped {min(wrong)} times in {_UPDATES} updates. The precision plugin's optimizer_step "
            "must return True when it has stepped"
        )
    return None


def frozen(runs: Runs) -> str | None:
    if not all(notes.is_frozen for notes in runs.plain.notes):
        return "A frozen parameter became trainable. Keep requires_grad as it is, also on a converted copy"
    return _advise(
        _has_moved(runs, runs.plain.model.frozen, "A frozen parameter"),
        "Leave its gradient None: with zeros, weight decay and momentum still act on it",
    )


def tied(runs: Runs) -> str | None:
    if all(notes.is_tied for notes in runs.plain.notes):
        return None
    return (
        "Two layers that shared one parameter now have one each. Convert or move a parameter through its data, or "
        "put the same new parameter into every layer that held the old one"
    )


def unused(runs: Runs) -> str | None:
    try:
        fit = runs.fit(_UNUSED_WITH_ACCUMULATION)
    except ConfigurationError:  # As ddp does. The user is told, and so is not misled.
        return None
    return _advise(
        _has_moved(runs, fit.model.unused, "A parameter that no step uses"),
        "Where no rank has a gradient, leave it None: with zeros, weight decay and momentum still act on it",
    ) or _advise(
        _against_plain_loop(runs, fit) if _keeps(runs, weights, accumulation) else None,
        "One parameter is used by one rank in one batch, and one is unfrozen during the run. In each update, "
        "average those for which any rank has a gradient, or raise ConfigurationError on all ranks",
    )


def accumulation(runs: Runs) -> str | None:
    if _has_passed(runs, _UNUSED_WITH_ACCUMULATION):
        return None
    return _advise(
        _against_plain_loop(runs, runs.fit(Plan(accumulate=3))),
        "Each backward pass must add to the earlier ones' gradients, at the same scale, and a rank whose last loss is "
        "None must still send those. The votes hold loss weights that half precision cannot",
    )


def manual(runs: Runs) -> str | None:
    if not runs.strategy.supports_manual_optimization:
        return None
    fit = runs.fit(_MANUAL_WITH_CLIPPING if runs.makes("clipping") else Plan(is_manual=True))
    if not _keeps(runs, clipping):
        fit = runs.fit(Plan(is_manual=True))
    if runs.strategy.supports_closures and "closure" not in fit.notes[0].has_called:
        return "The closure of optimizer.step was not called. Pass it on in optimizer_step, or unset supports_closures"
    return _advise(
        _against_plain_loop(runs, fit) if _keeps(runs, weights) else None,
        "The step made two backward passes, which both go through synchronize, and stepped two optimizers. Averaging "
        "again must leave the first pass's gradients as they are, and unscaling, clipping and stepping must act only "
        "on the optimizer that they are given. Or unset supports_manual_optimization",
    )


def clipping(runs: Runs) -> str | None:
    if _has_passed(runs, _MANUAL_WITH_CLIPPING):
        return None
    if not (by_either := _against_plain_loop(runs, runs.fit(Plan(clipping=("norm", "value"))))):
        return None
    advice = (
        "the averaged gradients, and only those above the limit. A plugin that scales the loss must set scales_loss, "
        "and remove the scale in unscale, once however often that is called"
    )
    if by_norm := _against_plain_loop(runs, runs.fit(Plan(clipping=("norm", "norm")))):
        return f"{by_norm}. clip_grad_norm must take one norm over all parameters and shards. It must clip {advice}"
    return f"{by_either}. clip_grad_value must clip {advice}"


def overflow(runs: Runs) -> str | None:
    if not runs.precision.scales_loss:
        return None
    fit = runs.fit(Plan(overflows=True))
    for update, value in OVERFLOWS.items():
        sums = [notes.weight_sums for notes in fit.notes]
        if stepped := [rank for rank, of_rank in enumerate(sums) if of_rank[update] != of_rank[update - 1]]:
            if len(stepped) < len(sums):
                return (
                    f"One rank's gradient held {value}, and rank {stepped[0]} stepped while another skipped. Where the "
                    "ranks' gradients differ, agree_on_overflow must give all of them a non-finite one"
                )
            return (
                f"A gradient held {value}, and the weights changed all the same. The precision plugin's optimizer_step "
                "must not call step if any gradient, in any parameter group, is not finite"
            )
    taken = _UPDATES - len(OVERFLOWS)
    if wrong := {notes.scheduler_steps for notes in fit.notes} - {taken}:
        return (
            f"The scheduler stepped {min(wrong)} times, where {taken} of {_UPDATES} updates had finite gradients. The "
            "precision plugin's optimizer_step must return False for a step that it skips, and take all the others"
        )
    return _advise(
        _against_plain_loop(runs, fit) if _keeps(runs, weights) else None,
        "After an overflow, keep nothing of its gradients, and unscale by the scale that backward used",
    )


def evaluation(runs: Runs) -> str | None:
    done, batch = runs.evaluation, samples(runs.ranks)
    if done.logged["samples"] != len(batch[0]):
        return (
            f"The test saw {done.logged['samples']:.0f} of {len(batch[0])} samples. Check data_parallel_rank and "
            "data_parallel_size, and that run_step runs the whole batch"
        )
    with torch.no_grad():
        outputs = Problem()(batch)
    expected = {"a logged mean": outputs.mean(), "predictions": outputs}
    found = {"a logged mean": torch.tensor(done.logged["mean output"])}
    found |= {} if done.predictions is None else {"predictions": done.predictions}
    return _advise(
        _differ("The results and one process's", found, expected, runs.tolerance),
        "run_step must return the whole batch's output in order, on the weights that the module was given",
    )


def resume(runs: Runs) -> str | None:
    # An overflow moves the loss scale from its first value, so that it shows if the scale is not restored.
    overflows = runs.precision.scales_loss and _keeps(runs, overflow)
    unbroken, resumed = runs.unbroken_and_resumed(overflows)
    what = "The weights of a resumed run and an unbroken one's"
    if wrong := _differ(what, resumed.model.state_dict(), unbroken.model.state_dict(), tolerance=0):
        return (
            f"{wrong}. Return all of the plugin's own state from state_dict, and every rank's share from "
            "optimizer_state. Check their load methods too, and the accelerator's random state"
        )
    for first, second in zip(unbroken.notes, resumed.notes, strict=True):
        for update, loss in second.losses.items():
            if abs(loss - first.losses[update]) > 0:
                return (
                    f"After a resume the scaled loss was {loss:.6g}, where the unbroken run's was "
                    f"{first.losses[update]:.6g}. Keep the loss scale with state_dict and load_state_dict"
                )
    return None


PROMISES: dict[str, Callable[[Runs], str | None]] = {
    check.__name__: check
    for check in (
        *(learning, teardown, dtype, steps, collectives, start, replicas, weights, schedule),
        *(frozen, tied, unused, accumulation, manual, clipping, overflow, evaluation, resume),
    )
}


def _advise(fault: str | None, advice: str) -> str | None:
    return fault and f"{fault}. {advice}"


def _has_passed(runs: Runs, harder: Plan) -> bool:
    """Whether an earlier promise's run, which does the same and more, equalled the plain loop. That saves a run."""
    return harder in runs.fits and not _against_plain_loop(runs, runs.fits[harder])


def _keeps(runs: Runs, *promises: Callable[[Runs], str | None]) -> bool:
    """If a promise does not hold, by design or not, a harder run that builds on it can show nothing new."""
    return all(runs.makes(promise.__name__) and not promise(runs) for promise in promises)


def _against_plain_loop(runs: Runs, fit: Fit) -> str | None:
    found = {name: weight for name, weight in fit.model.named_parameters() if name not in _NEVER_TRAINED}
    return _differ("The weights and a plain loop's", found, fit.notes[0].plain_loop, runs.tolerance)


def _has_moved(runs: Runs, parameter: Tensor, what: str) -> str | None:
    value = parameter.min().item()
    return None if abs(value - 1) <= runs.rounding else f"{what} went from 1 to {value:.3g}"


def _ranks_differ(runs: Runs, validations: slice) -> str | None:
    first, *others = (notes.validations[validations] for notes in runs.plain.notes)
    for rank, other in enumerate(others, 1):
        for expected, found in zip(first, other, strict=True):
            if wrong := _differ(f"Ranks 0 and {rank}", found, expected, runs.tolerance):
                return wrong
    return None


def _differ(what: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> str | None:
    """Names the tensor that is furthest off."""
    distances = {}
    for name, tensor in found.items():
        if tensor.shape != expected[name].shape:
            return f"{what} differ in the shape of {name}: {tuple(tensor.shape)} and {tuple(expected[name].shape)}"
        distances[name] = (tensor.double() - expected[name].double()).abs().max().item()
    too_far = {name: distance for name, distance in distances.items() if not distance <= tolerance}
    if not too_far:
        return None
    name = max(too_far, key=too_far.__getitem__)
    return f"{what} differ by {too_far[name]:.2g} in {name}, where {tolerance:g} is allowed"
