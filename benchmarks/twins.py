"""The anchors that transformers also has. The tests copy weights into these very models, and get the same logits."""

import torch
import transformers as hf

Q_SIZE = {"vocab_size": 1024, "hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
LLAMA_SIZE = Q_SIZE | {"intermediate_size": 384, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
MLA_SIZE = {"num_key_value_heads": 4, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32}
TWINS = {
    "llama": (hf.LlamaForCausalLM, LLAMA_SIZE),
    "gpt2": (
        hf.GPT2LMHeadModel,
        {"vocab_size": 1024, "n_positions": 512, "n_embd": 128, "n_layer": 4, "n_head": 4}
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    ),
    "bert-causal": (
        hf.BertLMHeadModel,
        Q_SIZE
        | {"intermediate_size": 512, "layer_norm_eps": 1e-5, "is_decoder": True}
        | dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), 0.0),
    ),
    "mistral": (hf.MistralForCausalLM, LLAMA_SIZE | {"num_key_value_heads": 2, "sliding_window": 128}),
    "mixtral": (
        hf.MixtralForCausalLM,
        LLAMA_SIZE
        | {"intermediate_size": 176, "num_key_value_heads": 2}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    ),
    "mamba": (hf.MambaForCausalLM, {"vocab_size": 1024, "hidden_size": 128, "num_hidden_layers": 4}),
    "kimi-linear": (
        hf.KimiLinearForCausalLM,
        LLAMA_SIZE
        | MLA_SIZE
        | {"num_hidden_layers": 8, "v_head_dim": 32, "linear_head_dim": 32, "linear_num_heads": 4}
        | {"moe_intermediate_size": 112, "num_local_experts": 7, "num_experts_per_tok": 2}
        | {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2}
        | {"mlp_layer_types": ["dense"] + ["sparse"] * 7}
        | dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
    ),
    "deepseek-v4": (
        hf.DeepseekV4ForCausalLM,
        Q_SIZE
        | {"num_hidden_layers": 8, "rms_norm_eps": 1e-5, "head_dim": 32, "q_lora_rank": 64, "sliding_window": 32}
        | {"moe_intermediate_size": 112, "num_experts_per_tok": 2, "n_routed_experts": 7}
        | {
            "layer_types": ["sliding_attention"] * 2
            + ["compressed_sparse_attention", "heavily_compressed_attention"] * 3
        }
        | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32}}
        | {"compress_rope_theta": 40000.0, "o_groups": 2, "o_lora_rank": 32, "partial_rotary_factor": 0.25}
        | {"index_n_heads": 4, "index_head_dim": 16, "index_topk": 16},
    ),
}


def twin(name: str, **changes: object) -> hf.PreTrainedModel:
    model_type, size = TWINS[name]
    return model_type(model_type.config_class(**size | changes))


class Peer(torch.nn.Module):
    """A twin as our trainer takes it. It too makes logits only where they are scored."""

    def __init__(self, name: str, **changes: object) -> None:
        super().__init__()
        hf.logging.set_verbosity_error()
        self.twin = twin(name, **changes)

    def forward(self, ids: torch.Tensor, last: int) -> torch.Tensor:
        return self.twin(ids, logits_to_keep=last, use_cache=False).logits
