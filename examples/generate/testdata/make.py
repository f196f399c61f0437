"""Writes the expected results in this folder, with Hugging Face's own libraries.

python3 make.py              # tokenizers.json and models.json: small folders, and what each setting makes of them
python3 make.py MODEL_DIR    # smollm2.json: what SmolLM2-135M-Instruct generates in float32
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

TEXTS = [
    "The capital of France is",
    "def fib(n):\n    if n < 2:\n        return n\n\n",
    "In 1969, 12345 people  said: it's  fine.  ",
    "<s>user\nHi there!</s>\n<s> assistant\n",
    "Grüße, 世界 🙂 naïve ²³ ½",
    "  leading\ttabs\r\nCRLF\u00a0\u00a0nbsp \u2003x",
    "I'LL don't 3.14 a1b2   7",
    "<m> a \t<m>\u00a0 b<m>c é<m> <m>_ <m><m>  <s> <m> x y",
]
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
]
LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(name, splitter=None, normalizer=None, byte_level=True):
    t = Tokenizer(models.BPE(byte_fallback=not byte_level, ignore_merges=name == "llama3"))
    if splitter:
        t.pre_tokenizer = splitter
    if normalizer:
        t.normalizer = normalizer
    d = decoders
    t.decoder = d.ByteLevel() if byte_level else d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)])
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    t.train_from_iterator(TEXTS[:7] if byte_level else TEXTS[:4], trainers.BpeTrainer(
        vocab_size=340 if byte_level else 110, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False))
    if name != "smollm2":
        t.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    file = json.loads(t.to_str())
    if not byte_level:
        vocab = file["model"]["vocab"]
        vocab |= {f"<0x{b:02X}>": len(vocab) + b for b in range(256)}
        file["model"]["merges"] = [" ".join(m) for m in file["model"]["merges"]]
    return file


def write(folder, base, changes):
    """Writes base's files, with the settings in changes in place of their own."""
    for name in base | changes:
        Path(folder, name).write_text(json.dumps(base.get(name, {}) | changes.get(name, {})))


def tokenizers():
    p, n = pre_tokenizers, normalizers
    bases = {name: {"tokenizer.json": trained(name, **options)} for name, options in {
        "smollm2": dict(splitter=p.Sequence([p.Digits(True), p.ByteLevel(add_prefix_space=False)])),
        "llama3": dict(splitter=p.Sequence([p.Split(Regex(LLAMA3), "isolated"), p.ByteLevel(add_prefix_space=False, use_regex=False)])),
        "llama2": dict(normalizer=n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")]), byte_level=False),
        "metaspace": dict(splitter=p.Metaspace(prepend_scheme="first", split=False), byte_level=False),
    }.items()}

    def marker(*flags, content="<m>"):
        return {"content": content} | {f: f in flags for f in ["single_word", "lstrip", "rstrip", "normalized", "special"]}

    def file(**settings):
        return {"tokenizer.json": settings}

    def config(**settings):
        return {"tokenizer_config.json": settings}

    def added(base, *markers):
        f = bases[base]["tokenizer.json"]
        return file(added_tokens=f["added_tokens"] + [m | {"id": len(f["model"]["vocab"]) + i} for i, m in enumerate(markers)])

    def state(step):
        return json.loads(step.__getstate__())

    def split(pattern):
        return file(pre_tokenizer=state(p.Sequence([p.Split(Regex(pattern), "isolated"), p.ByteLevel(add_prefix_space=False, use_regex=False)])))

    cases = [(base, "as it is", {}) for base in bases]
    for base in ["llama3", "llama2", "metaspace"]:
        for flags in ["lstrip", "rstrip", "single_word", "normalized", "normalized lstrip rstrip single_word"]:
            cases.append((base, flags, added(base, marker(*flags.split()))))
    cases += [
        ("llama3", "plain markers come before normalized ones", added("llama3", marker("normalized", content="b<m>c"), marker())),
        ("llama3", "a marker that is a piece already", added("llama3", marker(content="a"), marker())),
        ("llama3", "a token after the text", file(post_processor=state(processors.TemplateProcessing(
            single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])))),
        ("llama3", "a space before each word", file(pre_tokenizer=state(p.ByteLevel(add_prefix_space=True)))),
        ("llama3", "runs of digits", file(pre_tokenizer=state(p.Sequence([p.Digits(False), p.ByteLevel(add_prefix_space=False)])))),
        ("llama3", "spaces within a class", split(r"[^\r\n\s\d]+|[.\s]|\d")),
        ("llama3", "no decoder", file(decoder=None)),
        ("llama3", "truncation", file(truncation={"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0})),
        ("metaspace", "no prepend_scheme", file(pre_tokenizer={"type": "Metaspace", "replacement": "▁", "split": False})),
        ("metaspace", "no byte fallback in the decoder", file(decoder=state(decoders.Metaspace()))),
        ("llama3", "added_tokens_decoder", config(added_tokens_decoder={"0": marker("rstrip", content="<s>"), "340": marker("lstrip")})),
        ("llama2", "normalized by default", config(added_tokens_decoder={"366": {"content": "<m>"}})),
        ("llama3", "named tokens", config(pad_token="e", image_token="i", additional_special_tokens=["t"])),
        ("llama3", "a named token with flags", config(pad_token=marker("lstrip", "rstrip", content="a") | {"__type": "AddedToken"})),
        ("llama3", "special_tokens_map.json", config(pad_token="e") | {"special_tokens_map.json": {"pad_token": marker("lstrip", content="a")}}),
        ("llama3", "added_tokens.json", {"added_tokens.json": {"<m>": 340}}),
        ("llama3", "older files beside added_tokens_decoder", config(added_tokens_decoder={}) | {"added_tokens.json": {"<m>": 340}}),
        ("smollm2", "add_bos_token", config(add_bos_token=True, add_eos_token=True, bos_token="<s>", eos_token="</s>", clean_up_tokenization_spaces=True)),
        ("smollm2", "GPT2Tokenizer", config(tokenizer_class="GPT2Tokenizer")),
        ("llama3", "GPT2Tokenizer", config(tokenizer_class="GPT2TokenizerFast", add_prefix_space=True, added_tokens_decoder={"0": marker(content="<s>")})),
        ("llama3", "LlamaTokenizer", config(tokenizer_class="LlamaTokenizerFast")),
        ("llama3", "add_prefix_space", config(tokenizer_class="PreTrainedTokenizerFast", add_prefix_space=True)),
        ("llama2", "LlamaTokenizer", config(tokenizer_class="LlamaTokenizer")),
        ("llama2", "legacy", config(tokenizer_class="LlamaTokenizer", legacy=True, add_prefix_space=None)),
        ("llama2", "add_prefix_space", config(tokenizer_class="LlamaTokenizer", add_prefix_space=False, added_tokens_decoder={})),
    ]

    def results(base, changes):
        with tempfile.TemporaryDirectory() as folder:
            write(folder, bases[base] | {"config.json": {"model_type": "llama"}}, changes)
            t = AutoTokenizer.from_pretrained(folder)
        for text in TEXTS:
            # The program prints what follows a prompt, so leave out how a decoder starts a text.
            ids = t(text).input_ids
            yield {"Tokens": ids, "Text": t.decode([1] + ids).removeprefix("</s>")}

    return {"Texts": TEXTS, "Bases": bases, "Cases": [
        {"Name": name, "Base": base, "Changes": changes, "Results": list(results(base, changes))} for base, name, changes in cases]}


def noise(name, shape):
    """Returns the same weights as noise in settings_test.go."""
    x, values = zlib.crc32(name.encode()), []
    for _ in range(shape.numel()):
        x = (x * 1664525 + 1013904223) % 2**32
        values.append((x >> 16) / 32768 - 1)
    return torch.tensor(values).reshape(shape)


def small_models():
    base = {"config.json": dict(model_type="llama", vocab_size=24, hidden_size=32, intermediate_size=24, num_hidden_layers=2,
                                num_attention_heads=2, num_key_value_heads=1, max_position_embeddings=64)}
    shapes = LlamaForCausalLM(LlamaConfig(**base["config.json"])).state_dict()
    prompt = [3, 14, 15, 9, 2, 6, 5, 3, 5, 8]

    def tokens(changes, without=None):
        with tempfile.TemporaryDirectory() as folder:
            write(folder, base, changes)
            save_file({name: noise(name, w.shape) for name, w in shapes.items() if name != without}, Path(folder, "model.safetensors"))
            model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        ids = torch.tensor([prompt])
        return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, do_sample=False)[0, len(prompt):].tolist()

    def config(**settings):
        return {"config.json": settings}

    def generation(**settings):
        return {"generation_config.json": settings}

    plain = tokens({})
    end, llama3 = plain[2], dict(rope_type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4)
    cases = [
        ("no settings", {}),
        ("end token in config.json", config(eos_token_id=end)),
        ("end token in generation_config.json", config(eos_token_id=plain[0]) | generation(eos_token_id=[23, end])),
        ("no end token in generation_config.json", config(eos_token_id=end, repetition_penalty=3.0) | generation()),
        ("sampling", generation(do_sample=True, temperature=0.6, top_p=0.9, max_length=12, num_beams=1, pad_token_id=5)),
        ("repetition_penalty", generation(repetition_penalty=1.7)),
        ("repetition_penalty in config.json", config(repetition_penalty=3.0)),
        ("no_repeat_ngram_size 1", generation(no_repeat_ngram_size=1, eos_token_id=plain[1])),
        ("no_repeat_ngram_size 2", generation(no_repeat_ngram_size=2, suppress_tokens=list(range(6, 24)))),
        ("suppress_tokens", generation(suppress_tokens=[plain[1], 99])),
        ("begin_suppress_tokens", generation(begin_suppress_tokens=plain[:3])),
        ("bad_words_ids", generation(bad_words_ids=[plain[3:5], [plain[7]]])),
        ("bad_words_ids has the end token", generation(bad_words_ids=[[end], [23, 23]], eos_token_id=end)),
        ("min_length", generation(eos_token_id=end, min_length=len(prompt) + 3)),
        ("min_new_tokens", generation(eos_token_id=end, min_new_tokens=3)),
        ("min_new_tokens before min_length", generation(eos_token_id=end, min_new_tokens=2, min_length=20)),
        ("sliding_window", config(sliding_window=4)),
        ("sliding_window past the prompt", config(sliding_window=13)),
        ("sliding_window with no cache", config(sliding_window=4, use_cache=False)),
        ("sliding_window with a cache after all", config(sliding_window=4, use_cache=False) | generation()),
        ("linear rope", config(rope_scaling=dict(type="linear", factor=4), rope_theta=50)),
        ("dynamic rope", config(rope_scaling=dict(type="dynamic", factor=4.0))),
        ("rope_scaling beside rope_parameters", config(rope_scaling=dict(rope_type="linear", factor=4.0), rope_parameters=dict(rope_theta=50.0))),
        ("empty rope_scaling", config(rope_scaling={}, rope_parameters=dict(rope_theta=50.0), rope_theta=7.0)),
        ("llama3 rope", config(rope_scaling=llama3 | dict(original_max_position_embeddings=16))),
        ("llama3 rope with no original length", config(rope_parameters=llama3)),
        ("llama3 rope with the original length outside", config(
            rope_scaling=llama3 | dict(original_max_position_embeddings=32), original_max_position_embeddings=8)),
        ("swish", config(hidden_act="swish", pretraining_tp=2, rms_norm_eps=0.5)),
        ("tied", config(tie_word_embeddings=True), "lm_head.weight"),
        ("tied with its own head", config(tie_word_embeddings=True)),
        ("tied with only a head", config(tie_word_embeddings=True), "model.embed_tokens.weight"),
    ]
    return {"Base": base, "Prompt": prompt, "Cases": [
        {"Name": name, "Changes": changes, "Without": "".join(without), "Tokens": tokens(changes, *without)} for name, changes, *without in cases]}


def generated(folder):
    model, t = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(folder)
    for prompt in PROMPTS:
        ids = t(prompt, return_tensors="pt").input_ids
        yield {"Prompt": prompt, "Tokens": model.generate(ids, max_new_tokens=32, do_sample=False)[0, ids.shape[1]:].tolist()}


files = {"smollm2.json": list(generated(sys.argv[1]))} if sys.argv[1:] else {"tokenizers.json": tokenizers(), "models.json": small_models()}
for name, cases in files.items():
    Path(name).write_text(json.dumps(cases, ensure_ascii=False, separators=(",", ":")), encoding="utf-8")
