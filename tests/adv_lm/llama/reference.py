"""Llama, Mistral and Qwen in float64 NumPy, from a `transformers` folder, without our code."""

import json
import math

import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers

from tests.adv_lm.reference import log_softmax
from tests.support import sentences

SIZES = {"vocab_size": 340, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
SIZES |= {"max_position_embeddings": 64, "rms_norm_eps": 0.01, "rope_theta": 100.0}
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "beta_fast": 2.0, **STRETCH}
MODELS = {
    "llama": {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"rope_scaling": {"type": "linear", "factor": 2.0}, "sliding_window": 5},
    "qwen2": {"sliding_window": 5, "use_sliding_window": False, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": YARN},
}


def frequencies(settings):
    """Each pair's radians a position, and the factor on queries and keys."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    kind, size = rope.get("rope_type", rope.get("type")), settings["head_dim"]
    base, factor = rope.get("rope_theta", settings["rope_theta"]), rope.get("factor", 1)
    original, result = rope.get("original_max_position_embeddings"), []
    for pair in range(size // 2):
        plain, kept = base ** (-2 * pair / size), 0
        if kind == "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = (original * plain / (2 * math.pi) - low) / (high - low)
        if kind == "yarn":
            fast, slow = (
                size / 2 * math.log(original / (2 * math.pi * turns), base)
                for turns in (rope["beta_fast"], 1)
            )
            kept = (math.ceil(slow) - pair) / (math.ceil(slow) - max(0, math.floor(fast)))
        kept = min(1, max(0, kept))
        result.append(kept * plain + (1 - kept) * plain / factor)
    return np.array(result), 1 + 0.1 * math.log(factor) * (kind == "yarn")


def hidden(tensors, settings, tokens):
    """[T, D] the last layer's output for one sequence. Tensors may be complex, for derivatives."""
    times, size = np.arange(len(tokens)), settings["head_dim"]
    speeds, gain = frequencies(settings)
    cos, sin = (gain * np.tile(wave(np.outer(times, speeds)), 2) for wave in (np.cos, np.sin))
    window = settings["sliding_window"] if settings["model_type"] == "mistral" else len(tokens)
    unseen = np.where((times <= times[:, None]) & (times > times[:, None] - window), 0, -1e9)

    def dense(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, x):
        mean_square = (x * x).mean(axis=1, keepdims=True)
        return x / np.sqrt(mean_square + settings["rms_norm_eps"]) * tensors[f"{name}.weight"]

    def head(name, x, index):
        x = dense(f"{name}_proj", x)[:, index * size : (index + 1) * size]
        if name.endswith("v"):
            return x
        if settings["model_type"] == "qwen3":
            x = norm(f"{name}_norm", x)
        return x * cos + np.hstack([-x[:, size // 2 :], x[:, : size // 2]]) * sin

    x = np.zeros(1) + tensors["model.embed_tokens.weight"][tokens]
    for layer in (f"model.layers.{index}" for index in range(settings["num_hidden_layers"])):
        y, outputs = norm(f"{layer}.input_layernorm", x), []
        for index in range(settings["num_attention_heads"]):
            group = index * settings["num_key_value_heads"] // settings["num_attention_heads"]
            query = head(f"{layer}.self_attn.q", y, index)
            key, value = (head(f"{layer}.self_attn.{part}", y, group) for part in "kv")
            outputs.append(np.exp(log_softmax(query @ key.T / size**0.5 + unseen)) @ value)
        x = x + dense(f"{layer}.self_attn.o_proj", np.hstack(outputs))
        y = norm(f"{layer}.post_attention_layernorm", x)
        gate, up = dense(f"{layer}.mlp.gate_proj", y), dense(f"{layer}.mlp.up_proj", y)
        x = x + dense(f"{layer}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return norm("model.norm", x)


def next_token(tensors, settings, tokens):
    """[T, V] the log-probabilities of the token after each."""
    table = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    return log_softmax(hidden(tensors, settings, tokens) @ table.T)


def log_probabilities(tensors, settings, tokens):
    """[T − 1] of each token after the first."""
    return next_token(tensors, settings, tokens[:-1])[np.arange(len(tokens) - 1), tokens[1:]]


def random_tensors(settings):
    """Weights in bfloat16, large enough to make every term count."""
    kind, words, width = settings["model_type"], SIZES["vocab_size"], SIZES["hidden_size"]
    shapes = {"model.embed_tokens.weight": (words, width), "model.norm.weight": (width,)}
    if not settings.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (words, width)
    own = {"input_layernorm": (16,), "post_attention_layernorm": (16,)}
    own |= {"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)}
    own |= {"self_attn.q_proj": (32, 16), "self_attn.o_proj": (16, 32)}
    own |= {"self_attn.k_proj": (16, 16), "self_attn.v_proj": (16, 16)}
    if kind == "qwen3":
        own |= {"self_attn.q_norm": (8,), "self_attn.k_norm": (8,)}
    biased = {"llama": "_proj", "qwen2": ("q_proj", "k_proj", "v_proj")}.get(kind, ())
    for layer in range(2):
        for name, shape in own.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if name.endswith(biased):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    random = np.random.default_rng(0)
    tensors = {name: random.normal("norm" in name, 0.3, shape) for name, shape in shapes.items()}
    return {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}


def sentencepiece(is_legacy=False):
    """A tokenizer in the style of Llama 2's (the legacy one) or Mistral's: ▁, and byte tokens."""
    learner = tokenizers.SentencePieceBPETokenizer()
    learner.train_from_iterator(
        sentences(50), vocab_size=70, special_tokens=[], show_progress=False
    )
    learned = json.loads(learner.to_str())["model"]
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    ids, merges = {word: i for i, word in enumerate(words)}, list(map(tuple, learned["merges"]))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    backend.add_special_tokens(words[:3])
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    if is_legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", "first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    return backend


def write_model(folder, kind="llama", **changes):
    """A tiny random model in two shards, with a tokenizer, laid out as on the Hub."""
    folder.mkdir(exist_ok=True)
    settings = {"model_type": kind, "bos_token_id": 1, "eos_token_id": 2, **SIZES, **MODELS[kind]}
    tensors = random_tensors(settings)
    (folder / "config.json").write_text(json.dumps(settings | changes))
    sentencepiece().save(str(folder / "tokenizer.json"))
    files = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in set(files.values()):
        shard = {name: x for name, x in tensors.items() if files[name] == file}
        safetensors.numpy.save_file(shard, folder / file, metadata={"format": "pt"})
    return folder


def read_model(folder):
    """A folder's tensors in float64, and its settings."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= {name: np.float64(x) for name, x in safetensors.numpy.load_file(file).items()}
    return tensors, json.loads((folder / "config.json").read_bytes())
