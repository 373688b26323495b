"""GGUF files as the `gguf` package writes and reads them, and small tokenizers for llama.cpp."""

import subprocess

import gguf
import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

TYPES = gguf.GGMLQuantizationType
TEXT = (
    "It's 12345 o'clock, and THEY'LL pay $1,000.50!\n\n  def f(x):\n\treturn x**2  # naïve café 你好 🙂 2024\r\n"
    "We've 777777 apples;   you'd   want 31415926.  (really)\n"
)
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_gguf(path, tensors, keys=lambda writer: None, architecture="llama", **options):
    """A tensor is an array, or its bytes and its type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    keys(writer)
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def keys_of(path):
    """Each key's value, and the name of its type or of its items'."""
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (field.contents(), field.types[-1].name) for key, field in fields if not key.startswith("GGUF.")}


def tensors_of(path):
    """Each tensor's type, shape in values, and bytes."""
    return {
        tensor.name: (tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]), tensor.data.tobytes())
        for tensor in gguf.GGUFReader(path).tensors
    }


def _split(digits):
    split = pre_tokenizers.Split(tokenizers.Regex(_WORDS.replace("DIGITS", digits)), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
PRE_TOKENIZERS = {
    "gpt-2": _BYTES,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _BYTES]),
    "llama-bpe": _split(r"\p{N}{1,3}"),
    "qwen2": _split(r"\p{N}"),
}


def trained_tokenizer(pre):
    """Its merges were learned across words, so its tokens show where a pre-tokenizer cuts."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=370, initial_alphabet=_BYTES.alphabet(), max_token_length=3, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = PRE_TOKENIZERS[pre], tokenizers.decoders.ByteLevel()
    tokenizer.model.ignore_merges = pre == "llama-bpe"
    tokenizer.add_special_tokens(["<|begin|>", "<|end|>"])
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, stdin=subprocess.DEVNULL, timeout=200)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def llama_cpp_tokens(program, path, text):
    (prompt := path.with_suffix(".txt")).write_bytes(text.encode())
    printed = run(program("llama-tokenize"), "--model", path, "--file", prompt, "--ids", "--no-escape", "--log-disable")
    return [int(number) for number in printed.strip().strip(b"[]").split(b",")]


def llama_cpp_logits(program, path, text):
    """The text's tokens, and the logits after the last."""
    exact = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
    quick = ("--threads", 1, "--ctx-size", 256, "--no-warmup")
    saved = ("--save-logits", "--logits-output-dir", path.parent)
    run(program("llama-debug"), "--model", path, "--prompt", text, *exact, *quick, *saved)
    stem = path.parent / f"llamacpp-{path.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)
