"""Models in llama.cpp's file format: SmolLM2, and random ones of any architecture."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (It teaches NumPy bfloat16.)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

FOLDER = Path(__file__).resolve().parents[2] / "build" / "models"
Settings = Mapping[str, int | float | list[int]]
Shapes = Mapping[str, tuple[int, ...]]


def new_writer(path: Path, architecture: str, settings: Settings) -> gguf.GGUFWriter:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".part"), architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in settings.items():
        adders[type(value)](f"{architecture}.{key}", value)
    return writer


def finish(
    writer: gguf.GGUFWriter, tensors: Iterable[tuple[str, np.ndarray]], kind: str, path: Path
) -> Path:
    """Matrices are stored in the type `kind`, and the rest in float32."""
    for name, tensor in tensors:
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.astype(np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").replace(path)


def smollm2(kind: str = "F16") -> Path:
    """SmolLM2-135M with weights of that type. The first call downloads and converts it."""
    path = FOLDER / f"smollm2-135m-{kind.lower()}.gguf"
    if path.exists():
        return path
    patterns = ["*.json", "*.safetensors", "*.txt"]
    source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=patterns))
    config = json.loads((source / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    settings = attention_settings(
        layers, config["hidden_size"], heads, config["num_key_value_heads"]
    ) | {
        "context_length": config["max_position_embeddings"],
        "feed_forward_length": config["intermediate_size"],
        "rope.freq_base": float(config["rope_theta"]),
    }
    writer = new_writer(path, "llama", settings)
    numbers = json.loads((source / "vocab.json").read_text("utf-8"))
    special = json.loads((source / "tokenizer.json").read_text("utf-8"))["added_tokens"]
    controls = {token["id"] for token in special}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(numbers, key=numbers.get))
    writer.add_token_types(
        [kinds.CONTROL if i in controls else kinds.NORMAL for i in range(len(numbers))]
    )
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    half = config["hidden_size"] // heads // 2

    def converted(name: str, tensor: np.ndarray) -> tuple[str, np.ndarray]:
        # RoPE pairs a head's two halves in transformers, and neighbors in llama.cpp.
        if "q_proj" in name or "k_proj" in name:
            pairs = tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2)
            tensor = pairs.reshape(tensor.shape)
        return str(names.get_name(name, try_suffixes=[".weight"])), tensor

    tensors = load_file(source / "model.safetensors")
    return finish(writer, (converted(*item) for item in tensors.items()), kind, path)


def attention_settings(
    layers: int, width: int, heads: int, kv_heads: int
) -> dict[str, int | float | list[int]]:
    return {
        "block_count": layers,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }


def llama_layer(width: int, kv_width: int, hidden: int) -> dict[str, tuple[int, ...]]:
    return {
        "attn_norm.weight": (width,),
        "attn_q.weight": (width, width),
        "attn_k.weight": (kv_width, width),
        "attn_v.weight": (kv_width, width),
        "attn_output.weight": (width, width),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (hidden, width),
        "ffn_up.weight": (hidden, width),
        "ffn_down.weight": (width, hidden),
    }


def random_model(
    path: Path,
    architecture: str,
    settings: Settings,
    layers: list[Shapes],
    others: Shapes,
    kind: str = "F32",
) -> Path:
    """It has no tokenizer. `others` are the tensors outside the layers."""
    vocabulary = others["token_embd.weight"][0]
    writer = new_writer(path, architecture, {"vocab_size": vocabulary, **settings})
    writer.add_tokenizer_model("none")
    shapes = dict(others)
    for number, layer in enumerate(layers):
        shapes |= {f"blk.{number}.{name}": shape for name, shape in layer.items()}
    generator = np.random.default_rng(0)

    def drawn(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("norm.weight"):
            # Gemma 4 does not scale its scores, but leaves that to the queries' norm.
            return np.full(shape, shape[0] ** -0.5 if "q_norm" in name else 1)
        spread = 1 if "sinks" in name else shape[-1] ** -0.5
        return spread * generator.standard_normal(shape, np.float32)

    return finish(writer, ((name, drawn(name, s)) for name, s in shapes.items()), kind, path)


def layers_of_8b() -> Path:
    """Two layers of Llama 3 8B's shape, with random Q4_0 weights."""
    path = FOLDER / "layers-of-8b.gguf"
    if path.exists():
        return path
    settings = attention_settings(2, 4096, 32, 8)
    settings |= {"context_length": 1 << 17, "feed_forward_length": 14336}
    others = {"token_embd.weight": (256, 4096), "output_norm.weight": (4096,)}
    layer = llama_layer(4096, 1024, 14336)
    return random_model(path, "llama", settings, [layer, layer], others, "Q4_0")
