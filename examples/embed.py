"""Ranks sentences by their similarity to the first, with MiniLM's embeddings.

python examples/embed.py "A cat sits on a mat" "A kitten rests on a rug" "Shares fell sharply"
"""

import argparse

import torch
from transformers import AutoModel, AutoTokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModel.from_pretrained(options.model)

    # One program serves any number of sentences, of any length.
    @torch.compile(backend="tolk", dynamic=True, options={"freeze": True})
    def embed(tokens, mask):
        states = model(tokens, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1)

    batch = tokenizer(options.sentences, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        vectors = embed(batch.input_ids, batch.attention_mask)
    for score, sentence in sorted(zip((vectors @ vectors[0]).tolist(), options.sentences, strict=True))[::-1]:
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
