//! The keys of TRL, verl and Atropos that have another name here, or none.

pub(super) struct ForeignKeys {
    /// With spaces between them.
    pub(super) names: &'static str,
    pub(super) advice: &'static str,
}

const fn keys(names: &'static str, advice: &'static str) -> ForeignKeys {
    ForeignKeys { names, advice }
}

pub(super) const ALL: &[ForeignKeys] = &[
    keys(
        "reward_weight reward_weights reward_coef reward_scale",
        "the type `python` has `reward_weights`, and other rewards are added up under \
         `envs.NAME.extra_rewards`, where each has a `weight`; `envs.NAME.weight` is an environment's share of the batch",
    ),
    keys(
        "reward_funcs reward_fn reward_function custom_reward_function reward_manager",
        "set `envs.NAME.reward_funcs` in an environment of the type `python`, or \
         `envs.NAME.command` in one of the type `command`",
    ),
    keys(
        "env environment environments",
        "an environment's options go in a section such as [envs.math]",
    ),
    keys("model_name model_name_or_path model_path model_id base_model", "set `model.name`"),
    keys("path", "set `model.name` for the model, or `envs.NAME.train_dataset` for the items"),
    keys("tokenizer tokenizer_name tokenizer_path", "the tokenizer is that of `model.name`"),
    keys(
        "apply_chat_template_kwargs enable_thinking",
        "the template's variables go in `model.chat_template_kwargs`",
    ),
    keys("r lora_r lora_rank", "set `lora.rank`"),
    keys("load_in_4bit quantization quantization_config", "set `model.quantize` to `nf4`"),
    keys("target_parameters", "set `lora.experts` to `true`"),
    keys("use_peft finetuning_type", "set `train.tuning` to `lora` or `full`"),
    keys("fsdp fsdp_config deepspeed zero_stage", "set `train.sharding` to `full`"),
    keys("lora_alpha", "set `lora.alpha`"),
    keys("lora_adapter_path", "set `model.adapter`"),
    keys("max_steps total_steps total_training_steps num_steps", "set `train.steps`"),
    keys("num_train_epochs total_epochs num_epochs", "set `envs.NAME.epochs`"),
    keys(
        "per_device_train_batch_size gradient_accumulation_steps generation_batch_size \
         train_batch_size ppo_micro_batch_size ppo_micro_batch_size_per_gpu micro_batch_size \
         ppo_max_token_len_per_gpu",
        "`train.batch_size` counts the replies of a whole step, and `train.micro_batch_tokens` \
         sets the memory",
    ),
    keys(
        "steps_per_generation ppo_mini_batch_size mini_batch_size",
        "`train.substeps` is the number of updates that a batch is split into",
    ),
    keys(
        "num_iterations ppo_epochs num_ppo_epochs",
        "only PPO passes over a batch again: set `ppo.epochs`",
    ),
    keys("gradient_checkpointing enable_gradient_checkpointing", "set `train.recompute`"),
    keys(
        "max_batches_offpolicy",
        "`train.max_staleness` is how many steps old a group's weights may be",
    ),
    keys("save_steps save_freq", "set `train.checkpoint_every`"),
    keys("save_total_limit max_actor_ckpt_to_keep", "set `train.keep_checkpoints`"),
    keys("eval_steps test_freq eval_every", "set `envs.NAME.steps_per_eval`"),
    keys("lr", "set `optimizer.learning_rate`"),
    keys("lr_scheduler_type warmup_style", "set `optimizer.schedule`"),
    keys(
        "warmup_ratio lr_warmup_steps lr_warmup_steps_ratio",
        "set `optimizer.warmup_steps`, a number of updates",
    ),
    keys("grad_clip clip_grad", "set `optimizer.max_grad_norm`"),
    keys("adam_beta1 adam_beta2 beta1 beta2", "set both in `optimizer.betas`"),
    keys("adam_epsilon", "set `optimizer.epsilon`"),
    keys(
        "epsilon eps",
        "`grpo.eps_low` and `grpo.eps_high` clip the ratio, and `optimizer.epsilon` is AdamW's",
    ),
    keys(
        "epsilon_low epsilon_high clip_ratio clip_ratio_low clip_ratio_high cliprange",
        "set `grpo.eps_low` and `grpo.eps_high`, or the same in [ppo]",
    ),
    keys("delta clip_ratio_c", "`grpo.cap` bounds the ratio"),
    keys(
        "kl_coef kl_loss_coef use_kl_loss use_kl_in_reward kl_penalty",
        "`grpo.beta` or `ppo.beta` weighs the divergence from the reference",
    ),
    keys("use_bias_correction_kl", "set `grpo.kl_times_ratio`"),
    keys("entropy_coeff", "set `grpo.entropy_coef` or `ppo.entropy_coef`"),
    keys(
        "loss_type loss_mode loss_agg_mode importance_sampling_level",
        "`grpo.loss` chooses the loss, and `grpo.aggregation` its divisor",
    ),
    keys("scale_rewards norm_adv_by_std_in_grpo", "set `grpo.advantage`"),
    keys("adv_estimator", "set `train.objective`, and for GRPO `grpo.advantage`"),
    keys("mask_truncated_completions", "set `grpo.mask_truncated`"),
    keys(
        "vllm_importance_sampling_correction vllm_importance_sampling_mode \
         vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max \
         vllm_importance_sampling_cap",
        "set `grpo.correction` and `grpo.correction_range`",
    ),
    keys("lam", "set `ppo.lambda`"),
    keys("cliprange_value", "set `ppo.value_clip`"),
    keys("vf_coef", "set `ppo.value_coef`"),
    keys("num_generations n rollout_n", "set `envs.NAME.group_size`"),
    keys(
        "max_completion_length max_response_length response_length max_new_tokens max_tokens",
        "set `envs.NAME.train_max_tokens` and `envs.NAME.eval_max_tokens`",
    ),
    keys(
        "max_length max_seq_length max_model_len max_prompt_length prompt_length",
        "`envs.NAME.max_token_length` bounds a prompt and its reply together",
    ),
    keys(
        "temperature",
        "set `envs.NAME.rollout_temperature`, and for held-out items `envs.NAME.eval_temperature`",
    ),
    keys("top_k top_p", "set `envs.NAME.rollout_top_k` or `envs.NAME.rollout_top_p`"),
    keys("train_files dataset_name dataset_path", "set `envs.NAME.train_dataset`"),
    keys("val_files test_dataset", "set `envs.NAME.eval_dataset`"),
    keys("val_max_samples", "set `envs.NAME.max_eval_items`"),
    keys(
        "prompt_key dataset_text_field prompt_column answer_column",
        "name the data's columns in `envs.NAME.columns`",
    ),
    keys("shuffle_dataset", "set `envs.NAME.shuffle`"),
    keys("system_prompt", "set `envs.NAME.custom_system_prompt`"),
    keys("filter_groups", "set `envs.NAME.ensure_scores_are_not_same`"),
    keys("max_tool_calling_iterations", "set `envs.NAME.max_tool_calls`"),
    keys(
        "gpu_memory_utilization vllm_gpu_memory_utilization",
        "pass --memory-share, or set `worker.kv_cache_mib`",
    ),
    keys("max_num_batched_tokens", "set `worker.batch_tokens`"),
    keys("output_dir default_local_dir", "pass --out"),
    keys("resume_from_checkpoint resume_mode", "the same command with the same --out resumes"),
    keys("rollout_server_url", "pass --server"),
    keys(
        "report_to use_wandb wandb_name logger",
        "`rollcage dashboard` shows a run, and can send it to Weights & Biases",
    ),
    keys(
        "lora_dropout dropout min_p repetition_penalty sync_ref_model ref_model_sync_steps \
         num_generations_eval top_entropy_quantile use_vllm packing max_num_workers \
         min_items_sent_before_logging include_messages reasoning_effort max_reasoning_tokens",
        "it has no counterpart here, so leave it out",
    ),
];
