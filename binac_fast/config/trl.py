"""What to give in place of a setting of TRL's GRPOTrainer and GRPOConfig, or of PEFT's LoraConfig."""

from fnmatch import fnmatchcase

# Theirs and ours, where a value carries over.
RENAMED = {
    "reward_funcs": "reward",
    "train_dataset": "data",
    "eval_dataset": "eval_data",
    "model_name_or_path": "model",
    "dataset_name": "data",
    "output_dir": "out",
    "num_generations": "group_size",
    "num_generations_eval": "eval_samples",
    "max_completion_length": "max_new_tokens",
    "max_prompt_length": "max_prompt_tokens",
    "max_tool_calling_iterations": "max_turns",
    "chat_template_kwargs": "template_arguments",
    "learning_rate": "lr",
    "lr_scheduler_type": "lr_schedule",
    "max_steps": "steps",
    "num_train_epochs": "epochs",
    "eval_steps": "eval_every",
    "save_steps": "save_every",
    "save_total_limit": "keep_checkpoints",
    "data_seed": "seed",
    "disable_tqdm": "quiet",
    "vllm_server_base_url": "rollout_server",
    "r": "lora_rank",
    "lora_r": "lora_rank",
    "lora_target_modules": "target_modules",
}

_ADVICE = {
    "args": "give its fields as keywords",
    "peft_config use_peft": "use lora_rank, lora_alpha and target_modules",
    "generation_batch_size steps_per_generation": "a step has problems × group_size replies",
    "per_device_*_batch_size gradient_accumulation_steps auto_find_batch_size": (
        "a step has problems × group_size replies, in micro-batches that fit the free memory"
    ),
    "bf16* fp16* tf32": "use dtype",
    "use_cpu": "use device",
    "run_name": "use out",
    "resume_from_checkpoint": "use resume, with the run's folder as out",
    "eval_strategy eval_on_start do_eval": "a run evaluates before and after training, and every eval_every steps",
    "save_strategy": "use save_every",
    "load_best_model_at_end metric_for_best_model greater_is_better": (
        "with eval_split validation, the best checkpoint is kept"
    ),
    "use_vllm vllm_*": "sampling is built in, or use rollout_server",
    "generation_kwargs min_p repetition_penalty": "sampling takes temperature, top_p and top_k only",
    "tools environment_factory": "use env",
    "distillation_mode distillation_alpha distillation_topk distillation_add_tail": (
        "SDPO distils on the sampled tokens only"
    ),
    "remove_thinking_from_demonstration": "SDPO's teacher never reads a sibling's thought; leave it out",
    "rollout_func": "give a Method of your own as method",
    "push_to_hub hub_*": "`binac export` writes a folder for the Hub",
    "exclude_modules layers_to_transform layers_pattern target_parameters": "use target_modules",
    "alora_invocation_tokens": "use adapter_scope reply",
    "use_rslora": "multiply lora_alpha by the square root of lora_rank",
    "logging_* log_* num_completions_to_print": "every step and every reply is logged; leave it out",
    "optim* adam_*": "the optimiser is AdamW with torch's betas and epsilon",
    "deepspeed fsdp* ddp_* ds3_* accelerator_config parallelism_config": "for several GPUs, start under torchrun",
    (
        "processing_class task_type remove_unused_columns shuffle_dataset disable_dropout cast_lm_head_to_fp32 "
        "gradient_checkpointing* activation_checkpointing* use_liger_* liger_* torch_compile* dataloader_* "
        "use_transformers_* transformers_* cache_implementation pad_to_multiple_of torch_empty_cache_steps"
    ): "it is not needed here; leave it out",
    (
        "lora_dropout bias lora_bias modules_to_save init_lora_weights fan_in_fan_out *_pattern use_*ora qalora_* "
        "trainable_token_indices layer_replication ensure_weight_tying megatron_* inference_mode"
    ): "the adapters are plain LoRA, without dropout",
    (
        "delta sapo_* vespo_* entropy_* *_entropy top_entropy_quantile off_policy_mask_threshold sync_ref_model "
        "ref_model_* multi_objective_aggregation router_aux_loss_coef trust_remote_code lr_scheduler_kwargs "
        "model_init_kwargs reward_processing_classes *_config teacher_sync_steps use_teacher_server max_reprompt_len"
    ): "it has no counterpart here",
}


def trl_advice(name: str) -> str | None:
    if name in RENAMED:
        return f"use {RENAMED[name]!r}"
    return next((text for names, text in _ADVICE.items() if any(fnmatchcase(name, n) for n in names.split())), None)
