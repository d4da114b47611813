"""Tiny models of more families for oracle.py, with files laid out as each family publishes them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import save_file

VOCAB = 320
PAD, BOS, EOS = range(3)
TOKENS = dict(pad_token_id=PAD, bos_token_id=BOS, eos_token_id=EOS)
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
FP8_BLOCK = [16, 32]  # transformers cannot dequantise a weight that ends in part of a block.


@dataclass
class Family:
    config: dict
    # The adapter's `target_modules` and `target_parameters`.
    modules: list[str] | str
    parameters: list[str] | None = None
    # Turns the tensors that transformers holds in memory into those of the file.
    layout: Callable[[dict], dict] = dict
    # Whether config.json is what transformers makes of `config`, and not `config` itself.
    resaved: bool = False


def renamed(tensors, names):
    def rename(key):
        for pattern, replacement in names.items():
            key = re.sub(pattern, replacement, key)
        return key

    return {rename(key): tensor for key, tensor in tensors.items()}


def llava_names(tensors):
    return renamed(tensors, {
        r"^model\.language_model\.": "language_model.model.",
        r"^lm_head\.": "language_model.lm_head.",
        r"^model\.": "",
    })


def gemma3_names(tensors):
    tower = {r"^vision_tower\.(vision_model\.)?": "vision_tower.vision_model."}
    return renamed(llava_names(tensors), tower)


def granitemoe_names(tensors):
    return renamed(tensors, {
        r"experts\.gate_up_proj": "input_linear.weight",
        r"experts\.down_proj": "output_linear.weight",
        r"router\.weight": "router.layer.weight",
    })


def with_unused_keys_and_values(tensors):
    """Gemma 4's files hold these for the layers that share another's too, and nothing reads them."""
    unused = {}
    for sharer, owner in [(2, 0), (3, 1)]:
        for part in ["k_proj", "v_proj", "k_norm"]:
            key = "model.language_model.layers.{}.self_attn." + part + ".weight"
            unused[key.format(sharer)] = torch.randn_like(tensors[key.format(owner)])
    return tensors | unused


def with_mtp(tensors):
    """Adds parts of the multi-token prediction head, which transformers skips."""
    return tensors | {
        "mtp.fc.weight": torch.randn(64, 128),
        "mtp.layers.0.input_layernorm.weight": torch.randn(64),
    }


def experts_one_by_one(tensors):
    out = {}
    for key, tensor in tensors.items():
        owner, _, part = key.rpartition(".")
        if not owner.endswith(".experts"):
            out[key] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
        for index, expert in enumerate(tensor):
            for name, weight in zip(parts, expert.chunk(len(parts))):
                out[f"{owner}.{index}.{name}.weight"] = weight
    return out


def mxfp4(tensors):
    """Draws the experts afresh, as codes and exponents of about the same spread."""
    out = {}
    for key, tensor in tensors.items():
        if not key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            out[key] = tensor.bfloat16()
            continue
        experts, inputs, outputs = tensor.shape
        blocks = (experts, outputs, inputs // 32)
        out[key + "_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        out[key + "_scales"] = torch.randint(121, 124, blocks, dtype=torch.uint8)
    return out


def fp8(tensors):
    out = {}
    for key, tensor in tensors.items():
        if not key.endswith("_proj.weight"):
            out[key] = tensor.bfloat16()
            continue
        blocks = tensor.unflatten(1, (-1, FP8_BLOCK[1])).unflatten(0, (-1, FP8_BLOCK[0]))
        scales = blocks.abs().amax((1, 3)) / torch.finfo(torch.float8_e4m3fn).max
        scales *= torch.empty_like(scales).uniform_(1, 4)  # A neighbour's scale must not do.
        out[key] = (blocks / scales[:, None, :, None]).view_as(tensor).to(torch.float8_e4m3fn)
        out[key + "_scale_inv"] = scales
    return out


SIZES = dict(
    vocab_size=VOCAB, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512,
)
TEXT = SIZES | dict(hidden_act="silu", rms_norm_eps=1e-5)
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)


def plain(model_type, architecture, **settings):
    """The config of a language model alone, with the field names of transformers 4."""
    head = dict(model_type=model_type, architectures=[architecture + "ForCausalLM"])
    defaults = dict(torch_dtype="float32", tie_word_embeddings=False, rope_theta=10000.0)
    return head | TEXT | TOKENS | defaults | settings


def wrapped(model_type, architecture, **settings):
    """The config of a vision model around the language model in `text_config`."""
    head = dict(model_type=model_type, architectures=[architecture + "ForConditionalGeneration"])
    return head | dict(dtype="float32") | settings


GRANITE = dict(
    attention_bias=False, attention_multiplier=0.17, embedding_multiplier=1.7,
    residual_multiplier=0.6, logits_scaling=2.5, rope_scaling=None,
)
GEMMA4 = SIZES | TOKENS | dict(
    model_type="gemma4_text", hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6,
    attention_bias=False, head_dim=16, global_head_dim=32, enable_moe_block=False,
    vocab_size_per_layer_input=VOCAB, tie_word_embeddings=True,
    rope_parameters={
        FULL: dict(rope_type="proportional", partial_rotary_factor=0.25, rope_theta=2000.0),
        SLIDING: dict(rope_type="default", rope_theta=500.0)},
)
QWEN3_MOE = plain(
    "qwen3_moe", "Qwen3Moe", head_dim=32, rope_theta=1e6, rope_scaling=None, rms_norm_eps=1e-6,
    attention_bias=False, use_sliding_window=False, sliding_window=None, decoder_sparse_step=1,
    num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32,
)
GPT_OSS = plain(
    "gpt_oss", "GptOss", head_dim=32, attention_bias=True, layer_types=[SLIDING, FULL],
    sliding_window=24, num_local_experts=6, num_experts_per_tok=4, experts_per_token=4,
    swiglu_limit=1.5, initial_context_length=64, rope_theta=150000,
    rope_scaling=dict(
        rope_type="yarn", factor=8.0, beta_fast=32.0, beta_slow=1.0, truncate=False,
        original_max_position_embeddings=64),
)
DELTA_NET = dict(
    head_dim=32, rms_norm_eps=1e-6, linear_conv_kernel_dim=4, linear_num_key_heads=2,
    linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=32,
)
SHARED_EXPERT = dict(
    num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32,
    shared_expert_intermediate_size=96,
)
QWEN3_5 = TEXT | DELTA_NET | dict(
    attention_bias=False, attn_output_gate=True, eos_token_id=EOS, mlp_only_layers=[],
    mamba_ssm_dtype="float32", mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False,
    rope_parameters=dict(
        rope_type="default", rope_theta=2000, partial_rotary_factor=0.25, mrope_interleaved=True,
        mrope_section=[2, 1, 1]),
)
QWEN3_5_TOWER = dict(
    depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64, patch_size=2,
    num_position_embeddings=16, deepstack_visual_indexes=[],
)

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
# PEFT takes the bare names of an MLP to mean the routed experts as well.
DENSE_MLP = ["mlp." + name for name in MLP]
SHARED_MLP = ["shared_expert." + name for name in MLP] + ["shared_expert_gate"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
QWEN3_5_MIXERS = ATTENTION + ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj"]


def in_language_model(names):
    """A pattern that leaves out the vision tower's layers of the same names."""
    return rf".*language_model\.layers\..*\.({'|'.join(names)})"


FAMILIES = {
    "mistral": Family(plain("mistral", "Mistral", sliding_window=20), ATTENTION + MLP),
    "ministral3": Family(
        wrapped(
            "mistral3", "Mistral3", tie_word_embeddings=False, image_token_index=VOCAB,
            multimodal_projector_bias=False, spatial_merge_size=2, vision_feature_layer=-1,
            vision_config=TOWER | dict(model_type="pixtral", head_dim=16, image_size=8, patch_size=2),
            text_config=TEXT | dict(
                model_type="ministral3", head_dim=32, sliding_window=None,
                rope_parameters=dict(
                    rope_type="yarn", type="yarn", rope_theta=10000.0, factor=16.0, beta_fast=32.0,
                    beta_slow=1.0, mscale=1.2, mscale_all_dim=0.7, llama_4_scaling_beta=0.3,
                    original_max_position_embeddings=32))),
        in_language_model(ATTENTION + MLP), layout=llava_names),
    "olmo3": Family(
        plain(
            "olmo3", "Olmo3", num_hidden_layers=3, layer_types=[SLIDING, FULL, SLIDING],
            sliding_window=20, attention_bias=False,
            rope_theta=500000,  # transformers gives the windowed layers this whatever is written.
            rope_scaling=dict(
                rope_type="yarn", factor=8.0, attention_factor=1.3, beta_fast=32, beta_slow=1,
                original_max_position_embeddings=64)),
        ATTENTION + MLP),
    "phi3": Family(
        plain(
            "phi3", "Phi3", tie_word_embeddings=True, sliding_window=60, partial_rotary_factor=0.75,
            max_position_embeddings=4096, original_max_position_embeddings=512,
            rope_scaling=dict(
                type="longrope", short_factor=[1.05, 1.2, 1.4, 1.7, 2.1, 2.6],
                long_factor=[1.5, 2.5, 4.0, 7.0, 12.0, 20.0])),
        ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]),
    "granite": Family(plain("granite", "Granite", mlp_bias=False, **GRANITE), ATTENTION + MLP),
    "gemma4": Family(
        wrapped(
            "gemma4", "Gemma4", tie_word_embeddings=True, audio_config=None,
            vision_config=TOWER | dict(
                model_type="gemma4_vision", num_key_value_heads=2, head_dim=16, patch_size=2,
                position_embedding_size=16, use_clipped_linears=True),
            text_config=GEMMA4 | dict(
                num_hidden_layers=4, layer_types=[SLIDING, FULL, SLIDING, FULL], sliding_window=20,
                num_kv_shared_layers=2, use_double_wide_mlp=True, hidden_size_per_layer_input=32,
                attention_k_eq_v=False, num_global_key_value_heads=None,
                final_logit_softcapping=6.0)),
        in_language_model(ATTENTION + MLP + ["per_layer_input_gate", "per_layer_projection"]),
        layout=with_unused_keys_and_values),
    "gemma4-k-is-v": Family(
        GEMMA4 | dict(
            architectures=["Gemma4ForCausalLM"], dtype="float32", num_hidden_layers=3,
            layer_types=[SLIDING, SLIDING, FULL], sliding_window=9, hidden_size_per_layer_input=0,
            attention_k_eq_v=True, num_global_key_value_heads=1),
        ATTENTION + MLP, resaved=True),
    # Like the published ones, its text_config leaves out what has the default value.
    "gemma3-wrapped": Family(
        wrapped(
            "gemma3", "Gemma3", eos_token_id=[EOS], mm_tokens_per_image=4,
            vision_config=TOWER | dict(
                model_type="siglip_vision_model", image_size=8, patch_size=2, vision_use_head=False),
            text_config=SIZES | dict(
                model_type="gemma3_text", head_dim=32, num_hidden_layers=3, sliding_window=20,
                sliding_window_pattern=3, rope_scaling=dict(rope_type="linear", factor=8.0))),
        in_language_model(ATTENTION + MLP), layout=gemma3_names),
    "qwen3_moe": Family(
        QWEN3_MOE | dict(num_hidden_layers=3, mlp_only_layers=[1], norm_topk_prob=True),
        ATTENTION + DENSE_MLP, layout=experts_one_by_one),
    "qwen3_moe-experts": Family(
        QWEN3_MOE | dict(mlp_only_layers=[], norm_topk_prob=False),
        ATTENTION, EXPERTS, layout=experts_one_by_one),
    "granitemoe": Family(
        plain(
            "granitemoe", "GraniteMoe", tie_word_embeddings=True, num_local_experts=6,
            num_experts_per_tok=2, **GRANITE),
        ATTENTION, EXPERTS, layout=granitemoe_names),
    "gpt_oss": Family(GPT_OSS, ATTENTION, EXPERTS),
    "gpt_oss-mxfp4": Family(
        {key: value for key, value in GPT_OSS.items() if key != "torch_dtype"} | dict(
            quantization_config=dict(
                quant_method="mxfp4",
                modules_to_not_convert=[
                    "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens",
                    "lm_head"])),
        ATTENTION, layout=mxfp4),
    "qwen3_5": Family(
        wrapped(
            "qwen3_5", "Qwen3_5", tie_word_embeddings=True,
            vision_config=QWEN3_5_TOWER | dict(model_type="qwen3_5"),
            text_config=QWEN3_5 | dict(
                model_type="qwen3_5_text", tie_word_embeddings=True, num_hidden_layers=4,
                full_attention_interval=4, layer_types=[LINEAR, LINEAR, LINEAR, FULL])),
        QWEN3_5_MIXERS + MLP, layout=with_mtp),
    "qwen3_5_moe": Family(
        wrapped(
            "qwen3_5_moe", "Qwen3_5Moe", tie_word_embeddings=False,
            vision_config=QWEN3_5_TOWER | dict(model_type="qwen3_5_moe"),
            text_config={k: v for k, v in QWEN3_5.items() if k != "intermediate_size"}
            | SHARED_EXPERT | dict(
                model_type="qwen3_5_moe_text", full_attention_interval=2, layer_types=[LINEAR, FULL])),
        QWEN3_5_MIXERS + SHARED_MLP, layout=with_mtp),
    "qwen3_next": Family(
        plain(
            "qwen3_next", "Qwen3Next", num_hidden_layers=3, full_attention_interval=2,
            partial_rotary_factor=0.25, rope_theta=2000, rope_scaling=None, decoder_sparse_step=1,
            mlp_only_layers=[], norm_topk_prob=True, use_sliding_window=False, **DELTA_NET,
            **SHARED_EXPERT),
        ATTENTION + ["in_proj_qkvz", "in_proj_ba", "out_proj"] + SHARED_MLP,
        layout=lambda tensors: with_mtp(experts_one_by_one(tensors))),
    "qwen3-fp8": Family(
        plain(
            "qwen3", "Qwen3", head_dim=32, rope_theta=1e6, rope_scaling=None, rms_norm_eps=1e-6,
            torch_dtype="bfloat16",
            quantization_config=dict(
                quant_method="fp8", fmt="e4m3", activation_scheme="dynamic",
                weight_block_size=FP8_BLOCK)),
        ATTENTION + MLP, layout=fp8),
}


def randomise(key, tensor, config):
    """Draws one of the tensors of a newly initialised model. `config` is the language model's."""
    if tensor.dim() == 0:  # The bounds of a clipped layer in Gemma 4's vision tower.
        return
    if "norm" in key:
        added = 1 - tensor  # A norm that adds 1 to what it stores starts at 0.
        tensor.uniform_(0.5, 1.5)
        if config.model_type == "gemma4_text" and "q_norm" in key:
            tensor *= 0.3  # Nothing else scales its attention scores.
        if key.endswith("model.norm.weight"):
            # Without mixed signs, a tied head predicts the token that it has just read.
            tensor *= torch.randn_like(tensor).sign()
        tensor -= added
    elif key.endswith("layer_scalar"):
        tensor.uniform_(0.5, 0.9)
    elif key.endswith("A_log"):
        # From a head that keeps about 0.997 of its state at each token to one that keeps almost none.
        rates = torch.linspace(-5.5, 2, len(tensor))
        tensor.normal_(0, 0.2).add_(rates[torch.randperm(len(tensor))])
    elif key.endswith("sinks"):
        tensor.normal_(1, 1.5)
    elif key.endswith("bias"):
        tensor.normal_(0, 0.5)
    elif "embed_tokens" in key or "lm_head" in key:
        tensor.normal_(0, 0.2 * getattr(config, "logits_scaling", 1))
    else:
        inputs_first = config.model_type == "gpt_oss" and ".experts." in key
        tensor.normal_(0, 1.2 / math.sqrt(tensor.shape[1 if inputs_first else -1]))


def write_weights(folder, family):
    """Completes a folder that holds the family's config.json."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if family.resaved:
        config.save_pretrained(folder)
    model = getattr(transformers, config.architectures[0])(config)
    tensors = model.state_dict()
    if model.lm_head.weight is model.get_input_embeddings().weight:
        del tensors["lm_head.weight"]
    for key, tensor in tensors.items():
        randomise(key, tensor, config.get_text_config())
    stored = {key: tensor.clone() for key, tensor in family.layout(tensors).items()}
    save_file(stored, folder / "model.safetensors", metadata=dict(format="pt"))
    transformers.GenerationConfig(**TOKENS).save_pretrained(folder)
