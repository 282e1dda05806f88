"""A model's parts, with their sizes, shapes and FLOPs, as numbers and as text."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from torchere import argument_checks as check
from torchere.batches.nesting import whole_shape
from torchere.callbacks.example_pass import parts_of, run_example, takes_hooks
from torchere.errors import warn

UNKNOWN_SIZE = "?"
LEFTOVER_PARAMS_NAME = "other params"
NOT_APPLICABLE = "n/a"
PARAMETER_NUM_UNITS = [" ", "K", "M", "B", "T"]

Shape = str | list[Any]


def parse_batch_shape(batch: Any) -> Shape:
    """The shape as a list, nested as the batch's lists and tuples are. Anything else has ``UNKNOWN_SIZE``."""
    if hasattr(batch, "shape"):
        return [*batch.shape]
    return [*map(parse_batch_shape, batch)] if isinstance(batch, (list, tuple)) else UNKNOWN_SIZE


def get_human_readable_count(number: int) -> str:
    """Such as ``"1.2 K"`` or ``"400 M"``."""
    number = check.real_number(None, "number", number, least=0)
    thousands = min((len(str(int(number))) - 1) // 3, len(PARAMETER_NUM_UNITS) - 1)
    scaled = number / 1000**thousands
    digits = f"{scaled:.1f}" if thousands and scaled < 100 else f"{int(scaled):,}"
    return f"{digits} {PARAMETER_NUM_UNITS[thousands]}"


def get_formatted_model_size(total_model_size: float) -> str:
    return f"{total_model_size:,.3f}"


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(whole_shape(parameter).numel() for parameter in parameters if not nn.parameter.is_lazy(parameter))


class LayerSummary:
    """One layer's class, size and mode, and the shapes of its next call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.in_size: Shape = UNKNOWN_SIZE
        self.out_size: Shape = UNKNOWN_SIZE
        self._hook_handle = module.register_forward_hook(self._note, with_kwargs=True) if takes_hooks(module) else None

    def _note(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        inputs = [*args, *kwargs.values()]
        self.in_size = parse_batch_shape(inputs[0] if len(inputs) == 1 else inputs) or UNKNOWN_SIZE
        self.out_size = parse_batch_shape(output) or UNKNOWN_SIZE
        self.detach_hook()

    def detach_hook(self) -> None:
        """Stop waiting for a call."""
        if self._hook_handle:
            self._hook_handle.remove()

    @property
    def layer_type(self) -> str:
        return type(self._module).__name__

    @property
    def num_parameters(self) -> int:
        return _count(self._module.parameters())

    @property
    def training(self) -> bool:
        return self._module.training


class ModelSummary:
    """Lists the submodules down to ``max_depth``, or all of them for -1. Print it for a table.

    Shapes and FLOPs are those for the model's ``example_input_array``, which is not run if a layer is lazy or sharded.
    """

    def __init__(self, model: nn.Module, max_depth: int = 1) -> None:
        self._model = check.instance(self, "model", model, nn.Module, "an nn.Module")
        self._max_depth = check.whole_number(self, "max_depth", max_depth, least=-1)
        self._has_warned_of_lazy = False
        self._layer_summary = self.summarize()

    def summarize(self) -> dict[str, LayerSummary]:
        """Run the example, and return each listed layer's summary."""
        layers = {name: LayerSummary(part) for name, part in self.named_modules}
        try:
            with FlopCounterMode(display=False) as self._flop_counter:
                run_example(self._model)
        finally:
            for layer in layers.values():
                layer.detach_hook()
        return layers

    # For each layer

    @property
    def named_modules(self) -> list[tuple[str, nn.Module]]:
        return list(parts_of(self._model, self._max_depth).items())

    @property
    def layer_names(self) -> list[str]:
        return list(self._layer_summary)

    @property
    def layer_types(self) -> list[str]:
        return [layer.layer_type for layer in self._layer_summary.values()]

    @property
    def in_sizes(self) -> list[Shape]:
        return [layer.in_size for layer in self._layer_summary.values()]

    @property
    def out_sizes(self) -> list[Shape]:
        return [layer.out_size for layer in self._layer_summary.values()]

    @property
    def param_nums(self) -> list[int]:
        return [layer.num_parameters for layer in self._layer_summary.values()]

    @property
    def training_modes(self) -> list[bool]:
        return [layer.training for layer in self._layer_summary.values()]

    @property
    def flop_counts(self) -> dict[str, dict[Any, int]]:
        """By layer, and then by operator."""
        counts, root = self._flop_counter.get_flop_counts(), type(self._model).__name__
        return {name: counts.get(f"{root}.{name}", {}) for name in self._layer_summary}

    # For the whole model

    def _known_parameters(self) -> list[nn.Parameter]:
        lazy = [name for name, parameter in self._model.named_parameters() if nn.parameter.is_lazy(parameter)]
        if lazy and not self._has_warned_of_lazy:
            self._has_warned_of_lazy = True
            warn(f"The summary's totals leave out lazy parameters, such as {lazy[0]}. Call the model once before it.")
        return [parameter for parameter in self._model.parameters() if not nn.parameter.is_lazy(parameter)]

    @property
    def total_parameters(self) -> int:
        return _count(self._known_parameters())

    @property
    def trainable_parameters(self) -> int:
        return _count(parameter for parameter in self._known_parameters() if parameter.requires_grad)

    @property
    def total_layer_params(self) -> int:
        return sum(self.param_nums)

    @property
    def model_size(self) -> float:
        """Of the parameters, in megabytes."""
        return (
            sum(whole_shape(parameter).numel() * parameter.element_size() for parameter in self._known_parameters())
            / 1e6
        )

    @property
    def total_flops(self) -> int:
        return int(self._flop_counter.get_total_flops())

    @property
    def total_training_modes(self) -> dict[str, int]:
        """How many submodules, at any depth, are in each mode."""
        modes = [part.training for part in self._model.modules() if part is not self._model]
        return {"train": modes.count(True), "eval": modes.count(False)}

    # As text

    @property
    def _has_example(self) -> bool:
        return getattr(self._model, "example_input_array", None) is not None

    def _get_summary_data(self) -> list[tuple[str, list[str]]]:
        """Each column's title and cells. Programs written for Lightning call it by this name."""
        columns = {
            " ": [str(number) for number in range(len(self._layer_summary))],
            "Name": self.layer_names,
            "Type": self.layer_types,
            "Params": [*map(get_human_readable_count, self.param_nums)],
            "Mode": ["train" if mode else "eval" for mode in self.training_modes],
            "FLOPs": [get_human_readable_count(sum(counts.values())) for counts in self.flop_counts.values()],
        }
        if self._has_example:
            columns |= {"In sizes": [*map(str, self.in_sizes)], "Out sizes": [*map(str, self.out_sizes)]}
        if (leftover := self.total_parameters - self.total_layer_params) > 0:
            row = {" ": " ", "Name": LEFTOVER_PARAMS_NAME, "Params": get_human_readable_count(leftover)}
            for title, cells in columns.items():
                cells.append(row.get(title, NOT_APPLICABLE))
        return list(columns.items())

    def __repr__(self) -> str:
        hidden = (" ",) if self._has_example else (" ", "FLOPs")
        columns = [[title, *cells] for title, cells in self._get_summary_data() if title not in hidden]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        return "\n".join([*rows, totals_line(self.total_parameters, self.trainable_parameters, self.model_size)])


def totals_line(parameters: int, trainable: int, megabytes: float) -> str:
    return f"{parameters:,} parameters, {trainable:,} of them trainable, in {get_formatted_model_size(megabytes)} MB"
