"""Random NumPy programs, as source text. NumPy runs each line as it is written, which gives its shape."""

import math
import random
import re
import warnings
from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SCOPE = {"np": np, "ml_dtypes": ml_dtypes, "bfloat16": ml_dtypes.bfloat16, "windows": sliding_window_view}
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
LARGE_SIZES = [64, 96, 127, 128, 200, 256, 384, 513, 768, 1024, 1100, 2049, 5000, 65536, 262147, 1 << 20]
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

    @cached_property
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
    """A subclass's `make_` methods return an expression, or statements that assign to `{new}`."""

    def __init__(self, seed, large=False):
        self.most_elements, self.most_work = (2_000_000, 150_000_000) if large else (150_000, 3_000_000)
        self.most_lines = 4 if large else 9
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.choose = self.random.choice
        self.sizes = [self.choose(SIZES) for _ in range(3)] + [self.choose([1, 2, 3])]
        if self.chance(0.3):
            self.sizes[0] = self.choose(LONG_SIZES)
        if self.chance(0.25):
            # Equal sizes let more values meet, and let fusion mistake one axis for another.
            self.sizes = [self.choose([2, 3, 4, 8, 17])] * 3 + [1]
            self.most_lines *= self.choose([1, 2])
        if large:
            self.sizes[:3] = (
                self.choose(sizes) for sizes in (LARGE_SIZES, LARGE_SIZES[:9], SIZES[3:] + LARGE_SIZES[:4])
            )
        self.dtype = self.choose(FLOATS if self.chance(0.7) else INTEGERS)
        self.chaining = 0.6
        self.special = self.chance(0.2)
        self.arguments, self.values, self.lines, self.work = {}, {}, [], 1

    def products(self):
        """A short program around a matrix product, with the types and sizes that tensor cores take."""
        self.dtype = self.choose(["float16", "bfloat16"] * 3 + ["float32", "int8"])
        sizes = [1, 7, 8, 16, 24, 32, 40, 64, 64, 64, 72, 96, 100, 128, 128, 128, 129, 192, 256, 256, 328]
        self.sizes, self.most_work = [self.choose(sizes) for _ in range(3)], 2**31
        self.most_elements, batch = 400_000, self.choose([[], [], [2], [3], [2, 2]])
        self.argument([*batch, *self.random.sample(self.sizes, 2)], self.dtype)
        around = [self.make_binary, self.make_cast, self.make_slice, self.make_transpose, self.make_pad]
        around += [self.make_reduction, self.make_reshape, self.make_where, self.make_gather, self.make_write]
        product = self.choose([self.make_product, self.make_attention] * 3 + [self.make_convolution])
        for make in (self.choose(around), product, self.choose(around)):
            if make is product or self.chance(0.4):
                self.attempt(make)
        return self.finished()

    def views(self):
        """A chain of views, mostly of symbolic sizes, which fusion must turn into one offset."""
        self.sizes, self.chaining = [*self.random.sample([2, 3, 4, 5, 6, 8, 12], 3), 1], 1
        self.argument(self.sizes[: self.choose([1, 2, 2, 3])], self.dtype)
        makers = [self.make_slice, self.make_reshape, self.make_transpose] * 3
        makers += [self.make_view, self.make_view, self.make_pad, self.make_join, self.make_reduction]
        for _ in range(self.random.randint(2, 4)):
            self.attempt(self.choose(makers))
        last = tuple(self.values)[-1:]
        symbols = tuple(size for size in self.sizes[:3] if self.chance(0.7))
        return replace(self.finished(), results=last, symbols=symbols)

    def program(self):
        makers = [name for name in dir(self) if name.startswith("make_")]
        # Each program favours a few kinds of line, which makes them meet more often.
        makers += self.random.choices(makers, k=3) * 5 + ["make_binary", "make_reduction"] * 2
        wanted = self.random.randint(1, self.most_lines)
        for _ in range(60):
            if len(self.lines) < wanted:
                self.attempt(getattr(self, self.choose(makers)))
        return self.finished()

    def finished(self):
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
            line = text.format(new=new) if "{new}" in text or "write" in make.__name__ else f"{new} = {text}"
            _execute(line, self.values)
            fits = new not in self.values or (
                self.values[new].size <= self.most_elements and self.values[new].ndim <= 5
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
        if math.prod(shape) > self.most_elements:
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
                x = x * self.choose([1] * 8 + [1e-39, 1e-20, 50, 1e19, 1e37])
                odd = self.numbers.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 6e4, 1e-7], shape)
                x = np.where(self.numbers.random(shape) < self.choose([0.005, 0.1]), odd, x)
        name = f"a{len(self.arguments)}"
        with np.errstate(over="ignore"):
            self.arguments[name] = np.asarray(x).astype(dtype)
        self.values[name] = self.arguments[name].copy()
        return name

    def size(self):
        """A size by which the line being made may multiply its work."""
        size = self.choose([size for size in self.sizes if size * self.work <= self.most_work])
        self.work *= max(size, 1)
        return size

    def pick(self):
        """The name and value of an operand, most often a recent one."""
        if not self.values or self.chance(0.05):
            name = self.argument([self.size() for _ in range(self.choose([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))])
        else:
            name = list(self.values)[-1] if self.chance(self.chaining) else self.choose(list(self.values))
        return name, self.values[name]

    def shaped(self, shape, dtype=None):
        found = [
            n for n, x in self.values.items() if x.shape == tuple(shape) and dtype in (None, x.dtype.name)
        ]
        return self.choose(found) if found and self.chance(0.7) else self.argument(shape, dtype)

    def partner(self, x, dtype=None):
        """An operand that broadcasts to `x`."""
        fitting = [
            name
            for name, other in self.values.items()
            if other.ndim <= x.ndim
            and all(a in (1, b) for a, b in zip(other.shape[::-1], x.shape[::-1], strict=False))
            and dtype in (None, other.dtype.name)
        ]
        if fitting and self.chance(0.4):
            return self.choose(fitting)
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
