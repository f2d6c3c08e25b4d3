"""A small GPT-2 on the simulator and on a real GPU. It is written out, to need only PyTorch."""

import pytest
import torch
from torch import nn
from torch_support import agree, check, compiled

F = nn.functional
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
on_gpu = pytest.mark.parametrize("place", [pytest.param("cuda", marks=needs_gpu)])
in_both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


class Gpt2(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places, self.dropout = nn.Embedding(200, 128), nn.Embedding(64, 128), dropout
        self.inputs, self.mix = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 384)), nn.Linear(128, 128)
        self.mlp = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU("tanh"), nn.Linear(256, 128))

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        q, k, v = self.inputs(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).flatten(2))
        return F.layer_norm(x + self.mlp(x), [128]) @ self.words.weight.T / 16


def as_exact_as_eager(model, outcome, **options):
    ours, eager = outcome(compiled(model, **options)), outcome(model)
    exact = outcome(model.double())
    assert (ours.dtype, ours.device) == (eager.dtype, eager.device)
    assert (ours - exact).norm() < 3 * (eager - exact).norm()


@in_both_types
@torch.no_grad()
def test_on_the_simulator(dtype):
    model, tokens = Gpt2().to(dtype), torch.randint(200, (2, 32))
    as_exact_as_eager(model, lambda function: function(tokens), device="sim:sm_90a")


@on_gpu
@in_both_types
@pytest.mark.parametrize("options", [{}, {"freeze": True, "dynamic": True}], ids=["plain", "frozen"])
@torch.no_grad()
def test_logits(place, dtype, options):
    model, tokens = Gpt2().to(place, dtype), torch.randint(200, (2, 48), device=place)
    as_exact_as_eager(model, lambda function: function(tokens), **options)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@in_both_types
def test_gradients(place, dtype):
    model, tokens = Gpt2().to(place, dtype), torch.randint(200, (2, 32), device=place)

    def gradient(function):
        loss = F.cross_entropy(function(tokens).flatten(0, 1), tokens.roll(1).flatten())
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())])

    as_exact_as_eager(model, gradient)


@on_gpu
def test_attention_with_dropout_follows_the_seed(place):
    fast, tokens = compiled(Gpt2(0.2).to(place, torch.bfloat16)), torch.randint(200, (2, 32), device=place)
    results = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        results.append(fast(tokens))
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


@on_gpu
def test_strides_writes_and_numbers_on_the_host(place):
    def function(x, y, scale, count):
        x[1:3] += y.t()[:2] * scale
        return y.t() + count, x.sum().cpu()

    x, y = torch.randn(8, 6, device=place), torch.randn(6, 8, device=place)
    check(function, x, y, torch.tensor(1.5), 3)
    agree(compiled(function, dynamic=True), function, x, y, torch.tensor(1.5), 3)
