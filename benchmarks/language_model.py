"""SmolLM2-135M decoding a token at a time from its bf16 checkpoint, with a static cache.

    python -m benchmarks.language_model RUNNER [--profile]

prints one line of JSON. `benchmarks.weights` starts this once for each runner.
"""

import argparse
import json
import statistics
import time

import torch

from benchmarks.models import inductor_frozen, slowest_kernels

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The history of the printing press begins in"
CACHE_LENGTH = 128
TOKENS = 64


def frozen(weights=None):
    return lambda step: torch.compile(step, backend="tolk", options={"freeze": True, "weights": weights})


def inductor_tuned(step):
    torch._inductor.config.freezing = True
    return torch.compile(step, options={"max_autotune": True, "cpp_wrapper": True})


RUNNERS = {
    "eager": lambda step: step,
    "inductor": torch.compile,
    "inductor-frozen": inductor_frozen,
    "inductor-tuned": inductor_tuned,
    "tolk": lambda step: torch.compile(step, backend="tolk"),
    "tolk-frozen": frozen(),
    **{f"tolk-{name}": frozen(name) for name in ("bf16", "int8/g32", "int4/g32")},
}


@torch.no_grad()
def measure(runner, profile):
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)

    def step(tokens):
        return model(input_ids=tokens, cache=cache).logits[:, -1].float()

    def decode(step):
        """The prompt is read eagerly. Returns the tokens after it, and the seconds that each took."""
        cache.reset()
        tokens, seconds = [model(input_ids=prompt, cache=cache).logits[:, -1:].argmax(-1)], []
        for _ in range(TOKENS):
            start = time.perf_counter()
            tokens.append(torch.from_numpy(step(tokens[-1]).numpy().argmax(-1, keepdims=True)))
            seconds.append(time.perf_counter() - start)
        return torch.cat(tokens, 1), seconds

    compiled = RUNNERS[runner](step)
    first = decode(compiled)[1][0]
    runs = [decode(compiled) for _ in range(3)]
    tokens = runs[0][0]
    # One other turn changes all the text after it, so each choice is judged after the runner's own.
    logits = model(input_ids=torch.cat([prompt, tokens], 1)).logits[0, prompt.shape[1] : -1].float()
    regret = logits.max(-1).values - logits.gather(-1, tokens[0, 1:, None])[:, 0]
    return {
        "tokens_per_second": 1 / min(statistics.median(seconds) for _, seconds in runs),
        "first": first,
        "agreement": (regret == 0).float().mean().item(),
        "text": tokenizer.decode(tokens[0]),
        "kernels": slowest_kernels(lambda: compiled(torch.tensor([[1]])), None) if profile else [],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runner", choices=RUNNERS)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    print(json.dumps(measure(options.runner, options.profile)))
