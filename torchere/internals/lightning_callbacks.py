"""The methods of Lightning's callbacks that users override, and that torchere's callbacks do not have."""

UNCALLED_METHODS = {
    "ModelCheckpoint": (
        (
            *("_format_checkpoint_name", "_get_metric_interpolated_filepath_name", "_link_checkpoint"),
            *("_monitor_candidates", "_save_last_checkpoint", "_save_monitor_checkpoint"),
            *("_save_none_monitor_checkpoint", "_save_topk_checkpoint", "_should_remove_checkpoint"),
            *("_should_save_on_train_epoch_end", "_should_skip_saving_checkpoint", "_update_best_and_save"),
            "file_exists",
        ),
        "Override a hook, format_checkpoint_name, check_monitor_top_k, _save_checkpoint or _remove_checkpoint.",
    ),
    "EarlyStopping": (
        ("_improvement_message", "_log_info", "_should_skip_check", "_validate_condition_metric", "monitor_op"),
        "Override a hook, _run_early_stopping_check or _evaluate_stopping_criteria.",
    ),
    "LearningRateMonitor": (
        ("_add_prefix", "_add_suffix", "_extract_lr", "_extract_stats", "_get_optimizer_stats"),
        "Name the schedulers and parameter groups, or log the values in a hook.",
    ),
    "TQDMProgressBar": (
        (
            *("configure_columns", "init_predict_tqdm", "init_sanity_tqdm", "init_test_tqdm", "init_train_tqdm"),
            "init_validation_tqdm",
        ),
        "Override get_metrics, or the hook that starts a bar, such as on_validation_start.",
    ),
    "WeightAveraging": (("_copy_average_to_current", "_swap_models"), "Override the hook that would call it."),
}
"""By the name of the class: the methods, and what to do instead."""
