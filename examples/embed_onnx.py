"""Ranks sentences by their similarity to the first, with the ONNX MiniLM and no PyTorch.

python examples/embed_onnx.py "A cat sits on a mat" "A kitten rests on a rug" "Shares fell sharply"
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tolk_mlir.onnx

MODEL = "Xenova/all-MiniLM-L6-v2"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    model = tolk_mlir.onnx.prepare(hf_hub_download(MODEL, "onnx/model.onnx"), options.device)

    def embed(sentence):
        # The first call compiles one program, which serves every length.
        ids = np.array([tokenizer.encode(sentence).ids], np.int64)
        (states,) = model.run({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
        total = states[0].sum(0)
        return total / np.linalg.norm(total)

    vectors = np.stack([embed(sentence) for sentence in options.sentences])
    for score, sentence in sorted(zip(vectors @ vectors[0], options.sentences, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
