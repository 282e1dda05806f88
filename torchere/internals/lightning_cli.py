"""The private names of Lightning's CLI."""

INSTANTIATOR = "_instantiator"
"""A hyperparameter that marks the others as a config, from which the constructor's arguments have to be built."""

CLASS_PATH = "_class_path"
"""A hyperparameter that names the class, where the config chose it."""

UNCALLED_CLI_METHODS = (
    "_add_configure_optimizers_method_to_model",
    "_add_instantiators",
    "_add_subcommands",
    "_dump_config",
    "_prepare_subcommand_parser",
    "_setup_parser_kwargs",
)
"""Those methods of LightningCLI that torchere's does not have."""
