"""Greedy text generation with a KV cache, from GPT-2 or SmolLM2.

    python examples/generate.py "The capital of France is"
    python examples/generate.py --model HuggingFaceTB/SmolLM2-135M --dtype bfloat16 "Once upon a time"

The cache has a fixed size and is written in place, so every step after the prompt runs the same program.
"""

import argparse
import statistics
import time
from itertools import pairwise

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache


@torch.no_grad()
def generate(model, prompt, count, **compile_options):
    """Yields `count` tokens that follow `prompt`, a tensor of one row."""
    cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + count)

    def step(tokens):
        logits = model(tokens, past_key_values=cache, logits_to_keep=1).logits
        return logits[:, -1].argmax(-1, keepdim=True)

    if compile_options:
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        cache.early_initialization(1, heads, depth, model.dtype, model.device)
        step = torch.compile(step, fullgraph=True, dynamic=False, **compile_options)
    tokens = prompt
    for _ in range(count):
        tokens = step(tokens)
        yield tokens.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--backend", default="tolk", help="tolk, inductor, or none for eager PyTorch")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(options.device)
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids.to(options.device)
    how = {} if options.backend == "none" else {"backend": options.backend}
    tokens, times = [], [time.perf_counter()]
    for token in generate(model, prompt, options.tokens, **how):
        tokens.append(token)
        times.append(time.perf_counter())
    print(options.prompt + tokenizer.decode(tokens))
    if steps := [after - before for before, after in pairwise(times[2:])]:
        rate = 1 / statistics.median(steps)
        print(f"\n{times[2] - times[0]:.1f} s to the second token, then {rate:.0f} a second")


if __name__ == "__main__":
    main()
