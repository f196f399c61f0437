"""Tiny random models."""

import torch
import transformers

TOKENS = torch.tensor([[5, 9, 3, 60, 17, 8], [1, 2, 33, 4, 21, 6]])
SHAPE = {"vocab_size": 128, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}


def build(config, kind=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    return kind.from_config(config, **options).eval()


def llama(dtype=torch.float32, **changes):
    return build(transformers.LlamaConfig(**SHAPE | {"intermediate_size": 128, "num_hidden_layers": 4} | changes), dtype=dtype)


def mixtral(hidden_size=64, intermediate_size=128, **options):
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_hidden_layers": 2}
    return build(transformers.MixtralConfig(**SHAPE | sizes, num_local_experts=16), **options)


def llama4(**options):
    """Multiplies by all of its experts at once."""
    sizes = {"head_dim": 16, "intermediate_size": 64, "intermediate_size_mlp": 64, "num_hidden_layers": 2}
    return build(transformers.Llama4TextConfig(**SHAPE | sizes, num_local_experts=16), **options)


def t5(**changes):
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    return build(transformers.T5Config(**sizes | changes, decoder_start_token_id=0), transformers.AutoModelForSeq2SeqLM)


def gpt2():
    return build(transformers.GPT2Config(vocab_size=128, n_embd=64, n_layer=4, n_head=4, n_positions=32, eos_token_id=None))


def on_meta(model):
    with torch.device("meta"):
        return type(model)._from_config(model.config, dtype=model.dtype).eval()


def size_of(model):
    return sum(p.nbytes for p in model.parameters())


def generate(model):
    """Returns the logits of every step."""
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    tokens = TOKENS.to(model.device)
    return torch.stack(model.generate(tokens, attention_mask=torch.ones_like(tokens), **options).logits)
