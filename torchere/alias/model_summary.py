"""Lightning's ``utilities.model_summary``: a model's parts and their sizes, as numbers and as text."""

from torch import nn

from torchere import argument_checks as check
from torchere.callbacks.model_summary import known_parameters, parts_of


class ModelSummary:
    """Lists the submodules down to ``max_depth``, or all of them for -1."""

    def __init__(self, model: nn.Module, max_depth: int = 1) -> None:
        parts = parts_of(model, check.whole_number(self, "max_depth", max_depth, least=-1))
        self.layer_names = list(parts)
        self.layer_types = [type(part).__name__ for part in parts.values()]
        self.param_nums = [sum(each.numel() for each in known_parameters(part)) for part in parts.values()]
        self.training_modes = [part.training for part in parts.values()]
        parameters = known_parameters(model)
        self.total_parameters = sum(each.numel() for each in parameters)
        self.trainable_parameters = sum(each.numel() for each in parameters if each.requires_grad)
        self.model_size = sum(each.numel() * each.element_size() for each in parameters) / 1e6
        """In megabytes."""

    def __repr__(self) -> str:
        columns = [
            ["Name", *self.layer_names],
            ["Type", *self.layer_types],
            ["Params", *(f"{count:,}" for count in self.param_nums)],
            ["Mode", *("train" if mode else "eval" for mode in self.training_modes)],
        ]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        rows = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        counts = f"{self.total_parameters:,} parameters, {self.trainable_parameters:,} of them trainable"
        return "\n".join([*rows, f"{counts}, in {self.model_size:.3f} MB"])


def summarize(lightning_module: nn.Module, max_depth: int = 1) -> ModelSummary:
    return ModelSummary(lightning_module, max_depth)
