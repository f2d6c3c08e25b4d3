"""The kinds of line that random programs are made of. One that NumPy refuses is dropped."""

import math

import numpy as np
from programs import FLOATS, INTEGERS, SCOPE, VARIABLE, Generator, is_float, spelled


class Lines(Generator):
    def evaluate(self, expression, **more):
        return eval(expression, SCOPE | self.values | more)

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

    def make_eight_bit_edge(self, name, x):
        if not is_float(x):
            raise TypeError("only floats are stored in eight bits")
        return f"{name}.astype(ml_dtypes.float8_{self.choose(['e4m3fn', 'e5m2'])}).astype({name}.dtype)"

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
        if widths and self.chance(0.25):
            widths[-1] = self.choose([(0, 13), (9, 0), (20, 11)])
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

    def make_multiplied_out(self, name, x):
        other = self.shaped([x.shape[-1], self.size()], x.dtype.name)
        if self.work > 10 * self.most_elements:
            raise ValueError("too large")
        form = self.choose(["({} * {}).sum(-2)"] * 2 + ["np.square({} - {}).sum(-2)", "({} + {}).max(-2)"])
        return form.format(f"{name}[..., None]", other)

    def make_convolution(self, name, x):
        rank = self.choose([1, 2])
        window = tuple(self.choose([1, 2, 3, 3, 5]) for _ in range(rank))
        widths = [(0, 0)] * (x.ndim - rank) + [(self.choose([0, 1, 2]),) * 2] * rank
        steps = f"::{self.choose([1, 1, 2])}, " * rank + f"::{self.choose([1, 1, 1, 2])}, " * rank
        source = f"windows(np.pad({name}, {widths}), {window}, {tuple(range(-rank, 0))})[..., {steps}]"
        if self.chance(0.3):
            return f"{source}.{self.choose(['max', 'sum'])}({tuple(range(-rank, 0))})"
        self.work *= math.prod(window)
        shape = [self.size(), x.shape[-rank - 1], *self.evaluate(source).shape[-rank:]]
        labels = ["...chk,ock->...oh", "...chwkl,ockl->...ohw"][rank - 1]
        return f"np.einsum('{labels}', {source}, {self.shaped(shape, x.dtype.name)})"

    def make_attention(self, name, x):
        if not is_float(x) or x.ndim < 2:
            raise TypeError("attention is on float matrices")
        batch, length = x.shape[:-2] if self.chance(0.7) else (), self.size()
        keys, values = (self.shaped([*batch, length, n], x.dtype.name) for n in (x.shape[-1], self.size()))
        scores = np.broadcast_to(np.float32(0), (*x.shape[:-1], length))
        if scores.size > self.most_elements:
            raise ValueError("too large")
        steps = [f"{name} @ {keys}.swapaxes(-1, -2){self.choose(['', ' * 0.125', ' / 3'])}"]
        if self.chance(0.1):
            steps = [self.shaped(scores.shape, x.dtype.name)]
        for _ in range(self.choose([0, 1, 1, 1, 2])):
            mask, fill = self.mask("{new}", scores), self.choose(["-np.inf"] * 3 + ["-1e4"])
            forms = [
                *[f"np.where({mask}, {{new}}, {fill})"] * 3,
                f"np.where({mask}, {fill}, {{new}})",
                f"{{new}} + np.where({mask}, 0, {fill}).astype({{new}}.dtype)",
                f"{{new}} + {self.partner(scores, x.dtype.name)}",
                self.choose(["np.tanh({new}) * 3", "{new} * -0.5", "{new}.astype(np.float32)"]),
            ]
            steps.append(self.choose(forms))
        steps.append("np.exp({new} - {new}.max(-1, keepdims=True))")
        total = "{new}.sum(-1, keepdims=True)"
        forms = [
            *[f"{{new}} / {total} @ {values}", f"{{new}} @ {values} / {total}"] * 2,
            f"({{new}} * (1 / {total})).astype({values}.dtype) @ {values}",
            f"{{new}} / ({total} + 1e-3) @ {values}",
            f"{{new}} @ {values} + np.log({total})",
            f"({values}.swapaxes(-1, -2) @ ({{new}} / {total}).swapaxes(-1, -2))",
            f"{{new}} @ {values}",
        ]
        return "; ".join(f"{{new}} = {step}" for step in (*steps, self.choose(forms)))

    def make_constant(self, name, x):
        dtype, (rows, columns) = spelled(x.dtype.name), (1, 1, *x.shape)[-2:]
        a, b = (self.positions(name, x, self.axis(x)) for _ in range(2))
        forms = [
            f"np.full_like({name}, {self.literal(x)})",
            f"({a} * {self.choose([1, -2, 100])} {self.choose(['+', '-', '*'])} {b})",
            f"(({a} - {b}) {self.choose(['//', '%'])} {self.choose([3, -4])})",
            f"np.minimum({a}.astype(np.int8) * 9, 50)",
            f"np.tri({rows}, {columns}, {self.choose([-1, 0, 2])})",
            f"(1 - np.eye({rows}, {columns}, {self.choose([-1, 0])})) * -3",
            f"np.arange({columns})[::-1] ** {self.choose([1, 2])}",
        ]
        constant = f"({self.choose(forms)}).astype({dtype})"
        return self.choose([f"{name} {operator} {constant}" for operator in "+*<"])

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
        if (written := self.evaluate(f"x[{key}]", x=x)).size > 10 * self.most_elements:
            raise ValueError("too large")
        update = self.partner(written, x.dtype.name)
        if fancy and self.chance(0.6):
            # NumPy's `at` reads past the end of values that it should broadcast over several indices.
            update = f"np.broadcast_to({update}, {target}[{key}].shape)"
            key = key.replace(":", "slice(None)")
            return f"np.{self.choose(['add', 'add', 'maximum'])}.at({target}, ({key},), {update})"
        return f"{target}[{key}] {self.choose(['=', '=', '+='])} {self.choose([update] * 4 + ['1'])}"

    def make_computed_gather(self, name, x):
        axis = self.axis(x)
        source, extent = self.indices(50, [self.size()]), f"{name}.shape[{axis}]"
        forms = [
            f"{source} % {extent}",
            f"np.clip({source}, 0, {extent} - 1)",
            f"np.arange({extent}, like={name})[::-2] - {self.choose([0, 1])}",
            f"np.argsort({self.shaped([x.shape[axis]], 'int32')}, kind='stable')",
            "[0, -1, 0]",
        ]
        return f"{name}[{':, ' * axis}{self.choose(forms)}]"

    def make_update(self, name, x):
        return f"{{new}} = {name}.copy(); {self.assignment('{new}', x)}"

    def make_write(self, name, x):
        target = self.choose(list(self.arguments))
        if (
            any(target in VARIABLE.findall(line) for line in self.lines)
            and "int" in self.values[target].dtype.name
        ):
            raise TypeError("it may be an index")
        if self.chance(0.15):
            return f"{target}[...], {name}[...] = {name}.copy(), {target}.copy()"
        if self.chance(0.15):
            return f"{target}[{self.key(self.values[target])}].T[1:] {self.choose(['+=', '='])} 2"
        if self.chance(0.15):
            return f"{target}[1:] {self.choose(['+=', '='])} {target}[:-1]"
        if self.chance(0.3):
            return f"{target} {self.choose(['+=', '*='])} {self.choose([name, f'np.flip({target})'])}"
        return self.assignment(target, self.values[target])


def generate(seed, kind="any"):
    lines = Lines(seed, large=kind == "large")
    lines.most_lines = 3 if kind == "short" else lines.most_lines
    return {"products": lines.products, "views": lines.views}.get(kind, lines.program)()
