"""The methods of Lightning's classes that users override, and that torchere's classes do not have."""

UNCALLED_METHODS = {
    "ModelCheckpoint": (
        """_find_last_checkpoints _format_checkpoint_name _get_metric_interpolated_filepath_name _link_checkpoint
        _save_last_checkpoint _save_monitor_checkpoint _save_none_monitor_checkpoint _save_topk_checkpoint
        _should_remove_checkpoint _should_save_on_exception _should_save_on_train_epoch_end
        _should_skip_saving_checkpoint file_exists""",
        "Override a hook, format_checkpoint_name, check_monitor_top_k, _save_checkpoint or _remove_checkpoint.",
    ),
    "EarlyStopping": (
        "_improvement_message _log_info _should_skip_check _validate_condition_metric monitor_op",
        "Override a hook, _run_early_stopping_check or _evaluate_stopping_criteria.",
    ),
    "LearningRateMonitor": (
        """_add_prefix _add_suffix _check_duplicates_and_update_name _duplicate_param_group_names _extract_lr
        _extract_momentum _extract_stats _extract_weight_decay _find_names_from_optimizers _find_names_from_schedulers
        _get_optimizer_stats _remap_keys""",
        "Name the schedulers and parameter groups, or log the values in a hook.",
    ),
    "TQDMProgressBar": (
        """configure_columns init_predict_tqdm init_sanity_tqdm init_test_tqdm init_train_tqdm init_validation_tqdm
        _add_task _get_train_description _init_progress _resolve_refresh_rate _should_update _stop_progress
        _update_metrics""",
        "Override get_metrics, or the hook that starts a bar, such as on_validation_start.",
    ),
    "ModelSummary": ("_summary", "Override summarize."),
    "Timer": ("_check_time_remaining", "Set trainer.should_stop in a hook."),
    "WeightAveraging": ("_copy_average_to_current _swap_models", "Override the hook that would call it."),
}
"""By the name of Lightning's class: the methods, and what to do instead."""

UNCALLED_OUTSIDE_CALLBACKS = {
    "Trainer": (
        "_fit_impl _predict_impl _run _run_sanity_check _run_stage _teardown _test_impl _validate_impl",
        "Override fit, validate, test or predict, or use a callback.",
    ),
    "LightningModule": (
        """_apply_batch_transfer_handler _call_batch_hook _on_before_batch_transfer _set_hparams _to_hparams_dict
        _verify_is_manual_optimization""",
        "Override a hook, such as transfer_batch_to_device.",
    ),
    "Strategy": (
        """_configure_launcher _enable_model_averaging _get_process_group_backend _register_ddp_hooks
        _reset_optimizers_and_schedulers _setup_model _setup_model_and_optimizers _setup_optimizer backward
        configure_ddp determine_ddp_device_ids lightning_module_state_dict load_model_state_dict
        load_optimizer_state_dict model_sharded_context on_predict_end on_predict_start on_test_end on_test_start
        on_train_batch_start on_train_end on_train_start on_validation_end on_validation_start post_backward
        post_training_step pre_backward predict_step process_dataloader set_world_ranks setup
        setup_environment setup_optimizers setup_precision_plugin test_step training_step validation_step""",
        "Override a method of TrainingTypePlugin, such as wrap.",
    ),
    "Precision": (
        """_after_closure _clip_gradients _wrap_closure clip_grad_by_norm clip_grad_by_value clip_gradients
        convert_output on_load_checkpoint on_save_checkpoint post_backward pre_backward unscale_gradients""",
        "Override a method of PrecisionPlugin. The training type clips.",
    ),
    "Accelerator": ("parse_devices", "Override get_parallel_devices, which gets a count or a list of indices."),
    "TensorBoardLogger": ("_sanitize_params", "Override log_hyperparams."),
}
"""Reported only under the alias. In a class that was written for torchere, such a name is its author's own."""
