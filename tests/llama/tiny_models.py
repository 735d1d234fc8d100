"""Small random models, one for each way in which an architecture uses its cache."""

import functools
import tempfile
from pathlib import Path

from llama_models import attention_settings, llama_layer, random_model

WIDTH, HEADS, HEAD, KV_WIDTH, HIDDEN, WINDOW = 256, 4, 64, 128, 64, 200
NORM = (WIDTH,)
LLAMA = llama_layer(WIDTH, KV_WIDTH, HIDDEN)
ATTENTION = {name: shape for name, shape in LLAMA.items() if name.startswith("attn")}
FORWARD = {name: shape for name, shape in LLAMA.items() if name.startswith("ffn")}
EMBEDDING = {"token_embd.weight": (100, WIDTH)}
ENDS = EMBEDDING | {"output_norm.weight": NORM}
GEMMA = LLAMA | {"post_attention_norm.weight": NORM, "post_ffw_norm.weight": NORM}
HEAD_NORMS = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
FOLDER = tempfile.TemporaryDirectory()


def with_biases(shapes):
    return shapes | {name.replace("weight", "bias"): s[:-1] or s for name, s in shapes.items()}


def llama():
    return {}, [LLAMA] * 2, ENDS


def gemma2():
    """A sliding window and a soft cap."""
    settings = {"attention.sliding_window": WINDOW, "attn_logit_softcapping": 1.0}
    return settings, [GEMMA] * 2, ENDS


def gpt_oss():
    """A sliding window and learned sinks."""
    settings = {"attention.sliding_window": WINDOW, "expert_feed_forward_length": HIDDEN}
    settings |= {"expert_count": 2, "expert_used_count": 2}
    experts = {
        f"ffn_{n}_exps.weight": (2, *LLAMA[f"ffn_{n}.weight"]) for n in ("gate", "up", "down")
    }
    layer = ATTENTION | with_biases(experts | {"ffn_gate_inp.weight": (2, WIDTH)})
    layer |= {"post_attention_norm.weight": NORM, "attn_output.bias": NORM}
    layer |= {"attn_sinks.weight": (HEADS,)}
    return settings, [layer] * 2, ENDS | {"output.weight": (100, WIDTH)}


def gemma4():
    """Its last two layers read the caches of the first two."""
    settings = {"attention.sliding_window": WINDOW, "attention.shared_kv_layers": 2}
    settings |= {"attention.sliding_window_pattern": [1, 0, 1, 0]}
    settings |= {"attention.key_length_swa": HEAD, "attention.value_length_swa": HEAD}
    settings |= {"embedding_length_per_layer_input": 0}
    return settings, [GEMMA | HEAD_NORMS] * 4, ENDS | {"rope_freqs.weight": (HEAD // 2,)}


def lfm2():
    """Its first layer is recurrent."""
    settings = {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3}
    recurrent = FORWARD | {
        "attn_norm.weight": NORM,
        "shortconv.conv.weight": (WIDTH, 3),
        "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
        "shortconv.out_proj.weight": (WIDTH, WIDTH),
    }
    return settings, [recurrent, LLAMA | HEAD_NORMS], EMBEDDING | {"token_embd_norm.weight": NORM}


def bloom():
    """ALiBi."""
    layer = {name: s for name, s in LLAMA.items() if name.split(".")[0][-2:] not in "_q_k_v"}
    del layer["ffn_gate.weight"]
    layer["attn_qkv.weight"] = (WIDTH + 2 * KV_WIDTH, WIDTH)
    norms = with_biases({"token_embd_norm.weight": NORM, "output_norm.weight": NORM})
    return {"attention.layer_norm_epsilon": 1e-5}, [with_biases(layer)] * 2, EMBEDDING | norms


def deepseek2():
    """Latent attention."""
    rank, rotated = 64, 32
    settings = {"attention.head_count_kv": 1, "attention.q_lora_rank": 0}
    settings |= {"attention.kv_lora_rank": rank, "rope.dimension_count": rotated}
    settings |= {"attention.key_length": rank + rotated, "attention.value_length": rank}
    settings |= {"attention.key_length_mla": HEAD, "attention.value_length_mla": HEAD}
    settings |= {"leading_dense_block_count": 2, "expert_feed_forward_length": HIDDEN}
    settings |= {"expert_shared_count": 0}
    layer = {name: s for name, s in LLAMA.items() if name.split(".")[0][-2:] not in "_k_v"} | {
        "attn_kv_a_norm.weight": (rank,),
        "attn_kv_a_mqa.weight": (rank + rotated, WIDTH),
        "attn_k_b.weight": (HEADS, rank, HEAD - rotated),
        "attn_v_b.weight": (HEADS, HEAD, rank),
    }
    return settings, [layer] * 2, ENDS


@functools.cache
def model(describe):
    settings, layers, others = describe()
    common = attention_settings(len(layers), WIDTH, HEADS, KV_WIDTH // HEAD)
    common |= {"context_length": 4096, "feed_forward_length": HIDDEN}
    name = describe.__name__.replace("_", "-")
    return random_model(Path(FOLDER.name) / f"{name}.gguf", name, common | settings, layers, others)
