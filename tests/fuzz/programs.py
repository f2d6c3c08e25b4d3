"""Random NumPy programs, as source text. Each line is run by NumPy as it is written, which gives its shape."""

import math
import random
import re
import warnings
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SCOPE = {"np": np, "bfloat16": ml_dtypes.bfloat16, "windows": sliding_window_view}
FLOATS = ["float32"] * 6 + ["float64", "float64", "float16", "bfloat16"]
INTEGERS = [
    "int32",
    "int32",
    "int64",
    "int64",
    "int8",
    "int16",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "bool",
]
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 47, 64, 65]
LONG_SIZES = [100, 128, 129, 257, 300, 512, 1031, 4100, 70001]
MOST_ELEMENTS = 150_000
MOST_WORK = 3_000_000
VARIABLE = re.compile(r"\b[av]\d+\b")


@dataclass(frozen=True)
class Program:
    arguments: dict
    lines: tuple
    results: tuple
    symbols: tuple = ()
    """The sizes that are symbolic, wherever an argument has them."""

    @property
    def source(self):
        body = [*self.lines, f"return ({''.join(f'{name}, ' for name in self.results)})"]
        return f"def f({', '.join(self.arguments)}):\n" + "".join(f"    {line}\n" for line in body)

    @property
    def arrays(self):
        return tuple(self.arguments.values())

    @property
    def dynamic(self):
        axes = {
            name: {axis: f"n{size}" for axis, size in enumerate(x.shape) if size in self.symbols}
            for name, x in self.arguments.items()
        }
        return {name: found for name, found in axes.items() if found} or None

    def function(self):
        scope = dict(SCOPE)
        exec(self.source, scope)
        return scope["f"]

    def values(self):
        """Every variable after NumPy has run the program."""
        scope = {name: x.copy() for name, x in self.arguments.items()}
        for line in self.lines:
            _execute(line, scope)
        return scope

    def resized(self, sizes):
        """With each size replaced as the mapping says."""
        arguments = {n: np.resize(x, [sizes.get(s, s) for s in x.shape]) for n, x in self.arguments.items()}
        return replace(self, arguments=arguments, symbols=tuple(sizes.get(s, s) for s in self.symbols))

    def __str__(self):
        types = ", ".join(f"{name}: {x.dtype}{list(x.shape)}" for name, x in self.arguments.items())
        return f"# {types}{f'; dynamic={self.dynamic}' if self.dynamic else ''}\n{self.source}"


def _execute(line, scope):
    with warnings.catch_warnings(action="ignore"):
        exec(line, dict(SCOPE), scope)


def is_float(x):
    return "float" in x.dtype.name


def spelled(dtype):
    return dtype if dtype == "bfloat16" else f"np.{dtype}"


class Generator:
    """Each `make_` method returns an expression, or statements that assign to `{new}`."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.choose = self.random.choice
        self.sizes = [self.choose(SIZES) for _ in range(3)] + [self.choose([1, 2, 3])]
        if self.chance(0.3):
            self.sizes[0] = self.choose(LONG_SIZES)
        self.dtype = self.choose(FLOATS if self.chance(0.7) else INTEGERS)
        self.special = self.chance(0.2)
        self.arguments, self.values, self.lines = {}, {}, []

    def program(self):
        makers = [name for name in dir(self) if name.startswith("make_")]
        # Each program favours a few kinds of line, which makes them meet more often.
        makers += self.random.choices(makers, k=3) * 5 + ["make_binary", "make_reduction"] * 2
        wanted = self.random.randint(1, 9)
        for _ in range(60):
            if len(self.lines) < wanted:
                self.attempt(getattr(self, self.choose(makers)))
        names = [name for name in self.values if name[0] == "v"]
        text = "\n".join(line.replace(line.split()[0], "") if line[0] == "v" else line for line in self.lines)
        results = [name for name in names if name not in VARIABLE.findall(text) or self.chance(0.1)]
        symbols = {size for size in self.sizes if self.chance(0.6)} if self.chance(0.3) else ()
        return Program(self.arguments, tuple(self.lines), tuple(results), tuple(sorted(symbols)))

    def attempt(self, make):
        arguments, values, new = dict(self.arguments), dict(self.values), f"v{len(self.lines)}"
        try:
            self.work = 1
            name, x = self.pick()
            self.work = max(x.size, 1)
            text = make(name, x)
            line = text.format(new=new) if "{new}" in text or make == self.make_write else f"{new} = {text}"
            _execute(line, self.values)
            fits = new not in self.values or (
                self.values[new].size <= MOST_ELEMENTS and self.values[new].ndim <= 5
            )
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError):
            fits = False
        if fits:
            self.lines.append(line)
        else:
            self.arguments, self.values = arguments, values

    def chance(self, probability):
        return self.random.random() < probability

    def argument(self, shape, dtype=None, below=None):
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError("too large")
        dtype = dtype or (self.dtype if self.chance(0.9) else self.choose(FLOATS + INTEGERS))
        if below is not None:
            x = self.numbers.integers(-below, below, shape)
        elif dtype == "bool":
            x = self.numbers.random(shape) < 0.6
        elif "int" in dtype:
            x = self.numbers.integers(*self.choose([(-9, 10), (0, 4), (-(2**63), 2**63 - 1)]), shape)
        else:
            x = self.numbers.standard_normal(shape) * self.choose([1, 1, 3])
            x = np.rint(x) if self.chance(0.3) else x
            if self.special:
                odd = self.numbers.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 6e4, 1e-7], shape)
                x = np.where(self.numbers.random(shape) < self.choose([0.005, 0.1]), odd, x)
        name = f"a{len(self.arguments)}"
        self.arguments[name] = np.asarray(x).astype(dtype)
        self.values[name] = self.arguments[name].copy()
        return name

    def size(self):
        """A size by which the line being made may multiply its work."""
        size = self.choose([size for size in self.sizes if size * self.work <= MOST_WORK])
        self.work *= max(size, 1)
        return size

    def pick(self):
        """The name and value of an operand, most often a recent one."""
        if not self.values or self.chance(0.05):
            name = self.argument([self.size() for _ in range(self.choose([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))])
        else:
            name = list(self.values)[-1] if self.chance(0.6) else self.choose(list(self.values))
        return name, self.values[name]

    def shaped(self, shape, dtype=None):
        found = [
            n for n, x in self.values.items() if x.shape == tuple(shape) and dtype in (None, x.dtype.name)
        ]
        return self.choose(found) if found and self.chance(0.7) else self.argument(shape, dtype)

    def partner(self, x, dtype=None):
        """An operand that broadcasts to `x`."""
        if self.chance(0.6):
            return self.shaped(x.shape, dtype)
        shape = [1 if self.chance(0.4) else size for size in x.shape[self.random.randint(0, x.ndim) :]]
        return self.shaped(shape, dtype)

    def axis(self, x):
        return self.choose(range(x.ndim))

    def axes(self, x):
        if self.chance(0.7):
            return self.axis(x)
        return self.choose([None, tuple(sorted(self.random.sample(range(x.ndim), min(x.ndim, 2))))])

    def literal(self, x):
        return self.choose(["0", "1", "2", "3", *(["0.3", "-1.5", "0.125", "-0.0", "-np.inf"] * is_float(x))])

    def positions(self, name, x, axis):
        shape = "".join(", None" if other != axis else ", :" for other in range(x.ndim))[2:]
        return f"np.arange({name}.shape[{axis}], like={name})[{shape}]"

    def key(self, x):
        def entry(size):
            ends = [self.choose(["", "", 1, 2, -1, -2, size // 2]) for _ in range(2)]
            part = f"{ends[0]}:{ends[1]}:{self.choose(['', '', '', 2, 3, -1, -2])}"
            return self.choose(
                [":", ":", "::-1", "1:", ":-1", part, part, str(self.choose([0, -1, size // 2]))]
            )

        return ", ".join(map(entry, x.shape)) or "..."

    def make_unary(self, name, x):
        names = ["negative", "abs", "square", "sign"]
        if is_float(x):
            names += [
                "exp",
                "exp",
                "tanh",
                "sqrt",
                "log",
                "floor",
                "rint",
                "sin",
                "isnan",
                "log1p",
                "signbit",
            ]
        return f"np.{self.choose(names if is_float(x) else [*names, 'invert'])}({name})"

    def make_binary(self, name, x):
        operators = ["+", "+", "-", "*", "*", "<", ">=", "==", "maximum", "minimum"]
        operators += ["/", "/", "copysign", "%"] if is_float(x) else ["//", "%", "&", "|", "^", ">>", "<<"]
        operator, pair = (
            self.choose(operators),
            [name, self.literal(x) if self.chance(0.25) else self.partner(x)],
        )
        self.random.shuffle(pair)
        return f"np.{operator}({', '.join(pair)})" if operator.isalpha() else f" {operator} ".join(pair)

    def make_cast(self, name, x):
        return f"{name}.astype({spelled(self.choose(FLOATS + INTEGERS))})"

    def mask(self, name, x):
        if self.chance(0.3):
            return self.partner(x, "bool")
        left, right = (self.positions(name, x, self.axis(x)) for _ in range(2))
        if x.ndim > 1 and self.chance(0.7):
            left, right = (self.positions(name, x, x.ndim - back) for back in (1, 2))
        window = "({0} <= {1}) & ({0} > {1} - 5)"
        forms = ["{} <= {}"] * 3 + [
            "{} < {}",
            "{} >= {} - 3",
            "{} < 3",
            "({} + {}) % 3 == 0",
            "{} // 4 == {} // 4",
        ]
        return self.choose([*forms, window]).format(left, right)

    def make_where(self, name, x):
        other = self.literal(x) if self.chance(0.5) else self.partner(x)
        return f"np.where({self.choose([self.mask(name, x), f'{name} > 0'])}, {name}, {other})"

    def make_slice(self, name, x):
        return f"{name}[{self.key(x)}]"

    def make_transpose(self, name, x):
        return f"{name}.transpose({self.random.sample(range(x.ndim), x.ndim)})"

    def make_reshape(self, name, x):
        sizes, axis = [f"{name}.shape[{axis}]" for axis in range(x.ndim)], self.axis(x)
        factor = self.choose([n for n in (1, 2, 3, 4, 8) if x.shape[axis] % n == 0])
        parts = self.random.sample([str(factor), f"{sizes[axis]} // {factor}"], 2)
        merged = [*sizes[:axis], " * ".join(sizes[axis : axis + 2]), *sizes[axis + 2 :]]
        shape = self.choose([[*sizes[:axis], *parts, *sizes[axis + 1 :]], merged, sizes[::-1], ["-1"]])
        return f"{name}.reshape({', '.join(shape)})"

    def make_view(self, name, x):
        axis, count = self.axis(x), self.choose([1, 2, 3])
        forms = [
            f"np.roll({name}, {self.choose([1, -2, 5])}, {axis})",
            f"np.repeat({name}, {count}, {axis})",
            f"np.tile({name}, {count})",
            f"windows({name}, {count}, {axis})",
            f"np.broadcast_to({name}, ({count}, *{name}.shape))",
            f"np.expand_dims({name}, {axis})",
            f"np.diagonal({name}, {count - 2})",
            f"np.tril({name}, {count - 2})" if x.ndim > 1 else f"np.flip({name})",
        ]
        return self.choose(forms)

    def make_pad(self, name, x):
        widths = [tuple(self.choose([0, 0, 1, 2]) for _ in "ab") for _ in x.shape]
        modes = (
            ["'constant'"] * 3
            + [f"constant_values={self.literal(x)}"] * 2
            + ["'edge'", "'reflect'", "'wrap'"]
        )
        return f"np.pad({name}, {widths}, {self.choose(modes)})"

    def make_join(self, name, x):
        axis = self.axis(x)
        if self.chance(0.3):
            return f"np.stack([{name}, {self.shaped(x.shape)}], {self.choose([axis, -1])})"
        shapes = ([*x.shape[:axis], self.size(), *x.shape[axis + 1 :]] for _ in range(self.choose([1, 1, 2])))
        parts = [name, *map(self.shaped, shapes)]
        return f"np.concatenate([{', '.join(self.random.sample(parts, len(parts)))}], {axis})"

    def make_reduction(self, name, x):
        kind = self.choose(["sum"] * 5 + ["max"] * 3 + ["min", "mean", "var", "prod", "any", "all", "argmax"])
        axes = self.axis(x) if kind == "argmax" else self.axes(x)
        return f"{name}.{kind}({axes}, keepdims={self.chance(0.5)})"

    def make_normalisation(self, name, x):
        over = f"({self.axes(x)}, keepdims=True)"
        shifted = f"{{new}} = np.exp({name} - {name}.max{over}); {{new}} = "
        forms = [
            shifted + f"{{new}} / {{new}}.sum{over}",
            shifted + f"np.log({{new}}.sum{over})",
            f"({name} - {name}.mean{over}) / np.sqrt({name}.var{over} + 1)",
            f"{name} - {name}.{self.choose(['sum', 'max'])}{over}",
        ]
        return self.choose(forms)

    def make_product(self, name, x):
        dtype = x.dtype.name
        if self.chance(0.6):
            batch = x.shape[:-2] if self.chance(0.5) else ()
            if self.chance(0.2):
                return f"{self.shaped([*batch, self.size(), x.shape[-2]], dtype)} @ {name}"
            columns = [self.size()] if batch or self.chance(0.85) else []
            return f"{name} @ {self.shaped([*batch, x.shape[-1], *columns], dtype)}"
        sizes = dict(zip("abcde", x.shape, strict=False))
        left, sizes["z"] = "".join(sizes), self.size()
        right = "".join(self.random.sample(list(sizes), self.random.randint(1, min(len(sizes), 3))))
        kept = [label for label in dict.fromkeys(left + right) if self.chance(0.5 if label in right else 0.9)]
        self.random.shuffle(kept)
        other = self.shaped([sizes[label] for label in right], dtype)
        return f"np.einsum('{left},{right}->{''.join(kept)}', {name}, {other})"

    def make_attention(self, name, x):
        if not is_float(x) or x.ndim < 2:
            raise TypeError("attention is on float matrices")
        batch, length = x.shape[:-2] if self.chance(0.7) else (), self.size()
        keys, values = (self.shaped([*batch, length, n], x.dtype.name) for n in (x.shape[-1], self.size()))
        scores = np.broadcast_to(np.float32(0), (*x.shape[:-1], length))
        steps = [f"{name} @ {keys}.swapaxes(-1, -2){self.choose(['', ' * 0.125', ' / 3'])}"]
        if self.chance(0.3):
            steps.append(f"{{new}} + {self.partner(scores, x.dtype.name)}")
        if self.chance(0.7):
            steps.append(
                f"np.where({self.mask('{new}', scores)}, {{new}}, {self.choose(['-np.inf'] * 3 + ['-1e4'])})"
            )
        steps.append("np.exp({new} - {new}.max(-1, keepdims=True))")
        total = "{new}.sum(-1, keepdims=True)"
        steps.append(self.choose([f"{{new}} / {total} @ {values}", f"{{new}} @ {values} / {total}"]))
        return "; ".join(f"{{new}} = {step}" for step in steps)

    def make_scan(self, name, x):
        form = self.choose(["np.cumsum"] * 3 + ["np.cumprod", "np.maximum.accumulate"])
        return f"{form}({name}, {self.axis(x)})"

    def make_sort(self, name, x):
        return f"np.{self.choose(['sort', 'argsort'])}({name}, {self.axis(x)}, kind='stable')"

    def indices(self, extent, shape=None):
        shape = [self.size() for _ in range(self.choose([0, 1, 1, 1, 2]))] if shape is None else shape
        return self.argument(shape, self.choose(["int64", "int32"]), below=extent)

    def fancy_key(self, x):
        axis = self.axis(x)
        first = self.indices(x.shape[axis])
        if axis + 1 < x.ndim and self.chance(0.3):
            first += ", " + self.indices(x.shape[axis + 1], self.values[first].shape)
        return ":, " * axis + first

    def make_gather(self, name, x):
        if self.chance(0.7):
            return f"{name}[{self.fancy_key(x)}]"
        axis = self.axis(x)
        shape = [*x.shape[:axis], self.size(), *x.shape[axis + 1 :]]
        positions = self.choose([self.indices(x.shape[axis], shape), f"{name}.argmax({axis}, keepdims=True)"])
        return f"np.take_along_axis({name}, {positions}, {axis})"

    def assignment(self, target, x):
        fancy = self.chance(0.4)
        key = self.fancy_key(x) if fancy else self.key(x)
        update = self.partner(eval(f"x[{key}]", {"x": x, **self.values}), x.dtype.name)
        if fancy and self.chance(0.6):
            key = key.replace(":", "slice(None)")
            return f"np.{self.choose(['add', 'add', 'maximum'])}.at({target}, ({key},), {update})"
        return f"{target}[{key}] {self.choose(['=', '=', '+='])} {self.choose([update] * 4 + ['1'])}"

    def make_update(self, name, x):
        return f"{{new}} = {name}.copy(); {self.assignment('{new}', x)}"

    def make_write(self, name, x):
        target = self.choose(list(self.arguments))
        if (
            any(target in VARIABLE.findall(line) for line in self.lines)
            and "int" in self.values[target].dtype.name
        ):
            raise TypeError("it may be an index")
        if self.chance(0.3):
            return f"{target} {self.choose(['+=', '*='])} {self.choose([name, f'np.flip({target})'])}"
        return self.assignment(target, self.values[target])


def generate(seed):
    return Generator(seed).program()
