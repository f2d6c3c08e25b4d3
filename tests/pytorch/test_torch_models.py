"""Small random configurations of real architectures, and one real model. None may leave an op to PyTorch."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers
from torch_support import agree, check, check_gradients, compiled

from tolk_mlir.frontends.torch import record

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 128}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gpt2():
    config = transformers.GPT2Config(vocab_size=200, n_embd=64, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(config).eval()


def llama():
    config = transformers.LlamaConfig(vocab_size=200, num_key_value_heads=2, initializer_range=0.2, **SMALL)
    return transformers.LlamaForCausalLM(config).eval()


def test_gradients_of_gpt2():
    tokens = torch.randint(200, (2, 16))
    check_gradients(gpt2(), lambda model: torch.nn.functional.cross_entropy(model(tokens).logits.mT, tokens))


def test_greedy_decoding_in_a_static_cache():
    generate, model = runpy.run_path(EXAMPLES / "generate.py")["generate"], llama()
    prompt = torch.randint(200, (1, 5))
    with record() as runs:
        tokens = list(generate(model, prompt, 12, backend="tolk"))
    assert (
        tokens
        == model.generate(prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False)[0, 5:].tolist()
    )
    assert len(runs) == 12 and len({run.lowered for run in runs}) == 2


def test_greedy_decoding_in_a_growing_cache():
    model, prompt, how = llama(), torch.randint(200, (2, 5)), {"max_new_tokens": 10, "do_sample": False}
    expected = model.generate(prompt, **how)
    model.forward = compiled(model.forward)
    with record() as runs:
        assert torch.equal(model.generate(prompt, **how), expected)
    assert len({run.lowered for run in runs}) <= 3


@torch.no_grad()
def test_resnet():
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[128, 256], depths=[1, 1])
    model = transformers.ResNetForImageClassification(config).eval()
    check(lambda x: model(x).logits, torch.randn(2, 3, 40, 40), freeze=True)


@torch.no_grad()
def test_vit():
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL)).eval()
    check(lambda x: model(x).last_hidden_state, torch.randn(2, 3, 32, 32), freeze=True)


@torch.no_grad()
def test_whisper():
    sides = {
        f"{side}_{name}": n
        for side in ("encoder", "decoder")
        for name, n in {"layers": 1, "ffn_dim": 64}.items()
    }
    config = transformers.WhisperConfig(d_model=48, num_mel_bins=8, max_source_positions=20, **sides)
    model = transformers.WhisperModel(config).eval()
    check(
        lambda x, y: model(x, decoder_input_ids=y).last_hidden_state,
        torch.randn(1, 8, 40),
        torch.randint(99, (1, 5)),
    )


@torch.no_grad()
def test_minilm_at_any_batch_and_length():
    """Its layers are alike, so the first two serve. The ONNX tests run all six."""
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    del model.encoder.layer[2:]

    def embed(tokens, mask):
        return model(tokens, attention_mask=mask).last_hidden_state

    fast, programs = compiled(embed, dynamic=True, freeze=True), set()
    for batch, length in [(2, 9), (5, 70)]:
        mask = torch.arange(length) < torch.randint(1, length, (batch, 1))
        programs.update(
            agree(fast, embed, torch.randint(30000, (batch, length)), mask.long(), tolerance=2e-5)
        )
    assert len(programs) == 1


def test_the_training_example_learns():
    torch._dynamo.reset()
    losses = list(runpy.run_path(EXAMPLES / "train.py")["train"](120))
    assert losses[0] > 2 and losses[-1] < 0.2
