import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import agree, check, check_gradients, compiled

from tolk_mlir.frontends.torch import record
from tolk_mlir.outcome import InvalidProgram, Unsupported

F = nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "gaps": lambda x: x[1:, ::2, 1:5],
    "expanded": lambda x: x[:, :1].expand(4, 9, 8),
    "overlapping": lambda x: x[0].unfold(1, 3, 1),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_are_read_in_place(view):
    x = view(torch.randn(4, 6, 8))
    with record() as runs:
        result = compiled(lambda x: x * 2)(x)
    assert torch.equal(result, x * 2) and result.stride() == (x * 2).stride()
    (argument,) = runs[0].arguments
    assert argument.flags.c_contiguous and argument.ctypes.data == x.data_ptr()


def test_results_alias_as_in_eager_mode():
    def function(x):
        y = x + 1
        return x[1], y, y.t()[2:]

    x = torch.randn(5, 4, 6)[3]
    row, y, part = compiled(function)(x)
    torch.testing.assert_close((row, y, part), function(x))
    assert row.data_ptr() == x[1].data_ptr() and part.data_ptr() == y[0, 2].data_ptr()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.t(), lambda x: x[1:, ::2]])
def test_writes_to_inputs(view):
    def function(x, y):
        old = x * y
        x[1].add_(y[0])
        y.mul_(2)
        return old, x

    ours, y = torch.randn(6, 6), view(torch.randn(6, 6)).clone()
    theirs, other = ours.clone(), y.clone()
    torch.testing.assert_close(compiled(function)(view(ours), y), function(view(theirs), other))
    torch.testing.assert_close((ours, y), (theirs, other))


def test_writes_to_inputs_that_overlap():
    def function(a, b):
        a.add_(1)
        return a + b

    ours = torch.randn(9)
    theirs = ours.clone()
    torch.testing.assert_close(compiled(function)(ours[:6], ours[3:]), function(theirs[:6], theirs[3:]))
    torch.testing.assert_close(ours, theirs)


def test_inputs_may_come_to_overlap_or_overlap_otherwise():
    def function(a, b):
        a.add_(1)
        return a + b

    fast = compiled(function)
    for other in (lambda x: x[3:].clone(), lambda x: x[3:], lambda x: x[1:7], lambda x: x[1:7].clone()):
        agree(
            lambda x, other=other: fast(x[:6], other(x)),
            lambda x, other=other: function(x[:6], other(x)),
            torch.randn(9),
        )


def test_as_strided_follows_the_offset_of_each_call():
    fast, x = compiled(lambda x: x.as_strided((2,), (1,), 2) + 1), torch.arange(9.0)
    assert [fast(x[start : start + 6]).tolist() for start in (0, 1)] == [[3, 4]] * 2


def test_a_write_to_a_negated_view_is_not_lost():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="negated"):
        compiled(lambda x: x.add_(1))(torch.ones(3, dtype=torch.cfloat).conj().imag)


def test_one_program_serves_every_size():
    def function(x, y):
        both = torch.cat([x, y[:, 1:]], 1)
        return both.softmax(-1).flatten()[::2] / x.shape[1], torch.arange(both.shape[1]), x.numel()

    fast = compiled(function, dynamic=True)
    sizes = [(3, 5, 7), (4, 9, 6), (17, 40, 33)]
    assert len({agree(fast, function, torch.randn(b, m), torch.randn(b, n))[0] for b, m, n in sizes}) == 1


def test_numbers_that_vary():
    def function(x, shift, scale):
        return x.roll(shift, 0) * scale + shift, x[shift] + 1

    fast = compiled(function, dynamic=True)
    calls = [(2, 0.5), (3, 1.5), (-2, 2.5), (-5, 3.5), (4, 4.5)]
    programs = {agree(fast, function, torch.randn(8, 3), *numbers)[0] for numbers in calls}
    assert len(programs) < len(calls)


def test_sizes_rounded_from_floats():
    def function(x):
        return F.interpolate(x, scale_factor=1.5, mode="linear")

    fast = compiled(function, dynamic=True)
    for length in (7, 10, 7, 13):
        agree(fast, function, torch.randn(2, 3, length))


def test_item_and_control_flow():
    def function(x, count):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, [x * 2])
        return y * count.item()

    fast = compiled(function)
    for sign in (1, -1):
        assert len(agree(fast, function, sign * torch.rand(5), torch.tensor(3 + sign))) == 3


@pytest.mark.parametrize("values", [(True, False), (2.0, -0.0, torch.nan, torch.inf)])
def test_the_item_of_a_bool_or_an_odd_float(values):
    def function(x, number):
        return 1 / (x * number.item()), x * (number.item() > 0.5 if number.is_floating_point() else 1)

    fast = compiled(function)
    for value in values:
        agree(fast, function, torch.ones(2), torch.tensor(value))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.int16, torch.uint8])
def test_promotion(dtype):
    def function(x, y):
        return (
            x * 0.1,
            x + 300,
            x / y,
            x > 2.5,
            x.sum(),
            x * torch.tensor(2.5),
            x.div(7, rounding_mode="trunc"),
        )

    check(function, (torch.randn(40) * 20).abs().to(dtype), torch.arange(1, 41, dtype=torch.int32))


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize(
    "pick", [F.embedding, lambda i, x: x.gather(0, i[None]), lambda i, x: x.index_select(1, i)]
)
def test_an_index_out_of_range_raises(pick, index):
    with pytest.raises(IndexError):
        compiled(pick)(torch.tensor([0, index]), torch.randn(4, 4))


def with_missing_op(x):
    y = torch.linalg.qr(x * 2).R
    x += 1
    return y.abs() + 1, x[x > 1].sum()


def test_an_unsupported_op_names_itself_and_the_line():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        compiled(with_missing_op)(torch.randn(4, 4))
    error = caught.value.inner_exception
    assert isinstance(error, InvalidProgram) and isinstance(error.cause, Unsupported)
    assert "aten.linalg_qr" in str(error)
    assert error.location[:2] == (__file__, with_missing_op.__code__.co_firstlineno + 1)


def test_fallback_runs_and_lists_what_is_missing():
    with pytest.warns(UserWarning, match="test_torch_backend.py.*aten.linalg_qr"):
        assert len(check(with_missing_op, torch.randn(4, 4), fallback=True)) == 2


def test_an_unknown_option_is_refused():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="no option 'frozen'"):
        compiled(torch.sin, frozen=True)(torch.ones(3))


def test_random_numbers_follow_the_seed():
    def function(x):
        return (
            torch.rand_like(x),
            torch.rand_like(x),
            torch.randn_like(x),
            torch.randint(-3, 4, x.shape),
            F.dropout(x, 0.25),
        )

    fast, x = compiled(function), torch.ones(200, 500)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert all(map(torch.equal, first, fast(x))) and not any(map(torch.equal, first, second))
    uniform, other, normal, integers, dropped = (each.flatten().double() for each in first)
    # Kolmogorov's statistic, at a level of one in a thousand.
    ranks = torch.arange(x.numel()) / x.numel()
    for drawn in (uniform, torch.special.ndtr(normal)):
        assert (drawn.sort().values - ranks).abs().max() < 1.95 / x.numel() ** 0.5
    pairs = torch.stack([uniform, other, normal, uniform.roll(1), second[0].flatten()])
    assert (torch.corrcoef(pairs) - torch.eye(5)).abs().max() < 0.015
    assert integers.unique().tolist() == list(range(-3, 4)) and abs(integers.mean()) < 0.03
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3]) and abs(dropped.mean() - 1) < 0.01


@pytest.mark.parametrize("drop", [F.dropout, lambda x: checkpoint(F.dropout, x, use_reentrant=False)])
def test_dropout_has_the_same_mask_in_its_gradient(drop):
    x = torch.ones(1000, requires_grad=True)
    y = compiled(lambda x: drop(x))(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def small_network():
    norm = nn.BatchNorm2d(64)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.weight.data.normal_()
    layers = [nn.Conv2d(3, 64, 3, padding=1), norm, nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    layers += [
        nn.Conv2d(64, 128, 3, 2, 1, groups=2),
        nn.SiLU(),
        nn.AvgPool2d(2),
        nn.Flatten(2),
        nn.Linear(4, 64),
    ]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_weights_are_never_stale(freeze):
    model, other, x = small_network().eval(), small_network().eval(), torch.randn(2, 3, 16, 16)
    fast = compiled(lambda model, x: model(x), freeze=freeze)
    for change in (
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model.load_state_dict(other.state_dict(), assign=True),
    ):
        change()
        for each in (model, other):
            torch.testing.assert_close(fast(each, x), each(x))


@torch.no_grad()
def test_freezing_sees_the_writes_that_pytorch_does_not_count():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)).eval(), torch.randn(16, 32)
    fast, weight = compiled(model, freeze=True), model[0].weight
    weight.grad = torch.ones_like(weight)
    for change in (
        lambda: None,
        lambda: weight.data.mul_(2),
        lambda: (model.train()(x), model.eval()),
        torch.optim.Adam([weight], fused=True).step,
    ):
        change()
        torch.testing.assert_close(fast(x), model(x))


@torch.no_grad()
def test_freezing_folds_and_packs_once():
    model = small_network().eval()
    fast = compiled(model, dynamic=True, freeze=True)
    with record() as runs:
        for x in (torch.randn(2, 3, 16, 16), torch.randn(5, 3, 16, 16)):
            torch.testing.assert_close(fast(x), model(x))
    (lowered, first), (_, second) = runs
    assert "sqrt" not in lowered.text("graph") and first[-1] is second[-1]
    packed = weakref.ref(first[-1])
    del model, fast, runs, first, second
    torch._dynamo.reset()
    gc.collect()
    assert packed() is None


@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 200), (torch.float16, 7)])
def test_freezing_lays_out_a_16_bit_weight_for_one_row_and_changes_no_value(dtype, columns):
    model = nn.Linear(50, columns, bias=False, dtype=dtype).requires_grad_(False)
    fast = compiled(model, freeze=True)
    with record() as runs:
        for place in (0, 49):
            assert torch.equal(fast(torch.eye(50, dtype=dtype)[None, place])[0], model.weight[:, place])
            model.weight.mul_(3)
    assert runs[0].arguments[-1].shape[1:] == (50, 16)


def test_an_argument_that_is_written_may_be_another_tensor_at_each_call():
    def step(total):
        total.add_(1)

    fast, totals = compiled(step), torch.zeros(2, 8)
    for row in (0, 1, 1, 0, 1):
        fast(totals[row])
    assert totals.tolist() == [[2] * 8, [3] * 8]


def test_gradients_of_a_convolutional_network():
    model = nn.Sequential(
        small_network()[:-2], nn.ConvTranspose2d(128, 4, 3, 2, 1, 1), nn.AdaptiveAvgPool2d(3)
    )
    x = torch.randn(3, 3, 16, 16)
    check_gradients(model, lambda model: model(x).square().mean())


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_attention(dynamic):
    x, mask = torch.randn(2, 9, 16), torch.rand(2, 1, 9, 9) > 0.3
    mask[0, 0, 2] = False

    def loss_of(model):
        q, k, v = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in model(x).split([32, 16, 16], -1))
        masked = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return (masked * F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)).sum()

    check_gradients(nn.Linear(16, 64), loss_of, dynamic=dynamic)


def test_attention_is_one_kernel_however_it_is_written():
    def by_hand(q, k, v):
        hidden = torch.ones(48, 48, dtype=torch.bool).triu(1)
        return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    for function in (by_hand, lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)):
        (program,) = check(function, *(torch.randn(2, 3, 48, 16) for _ in range(3)))
        assert len(program.program.launches) == 1


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_the_attention_ops_of_cuda(name):
    """They have no CPU kernel, but they can be traced, and PyTorch's gradient formulas for them too."""
    op = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention")
    bias = () if name == "flash" else (None, True)
    inputs = [torch.randn(2, 3, 20, 8, requires_grad=True) for _ in range(3)]
    actual = compiled(lambda *qkv: op(*qkv, *bias, 0.0, True)[0])(*inputs)
    expected = F.scaled_dot_product_attention(*inputs, is_causal=True)
    gradients = (torch.autograd.grad(each.sin().sum(), inputs) for each in (actual, expected))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizer(foreach):
    torch._dynamo.reset()
    start, gradient, ends = torch.randn(2, 5), torch.randn(2, 5), []
    for wrap in (lambda step: step, lambda step: torch.compile(step, backend="tolk")):
        weights = [nn.Parameter(row.clone()) for row in start]
        step = wrap(torch.optim.AdamW(weights, lr=0.1, foreach=foreach).step)
        with record() as runs:
            for count in range(3):
                weights[0].grad, weights[1].grad = (row + count for row in gradient)
                step()
        ends.append(weights)
    assert runs
    torch.testing.assert_close(*ends)
