"""Random steps whose state is not a vector: a matrix, or a buffer that changes in a few slots."""

from compiler.composer import Composer
from compiler.templates import CASTS, POINTWISE, REDUCTIONS, VIEWS

ON_A_MATRIX = (
    "{a} * x0.sigmoid().unsqueeze(-1)",
    "{a} + x0.unsqueeze(-1) * x1.unsqueeze(-2)",
    "{a} + x0.unsqueeze(-1) * x1[:, :1].unsqueeze(-2)",
    "{a} - x0.unsqueeze(-1) * (x0.unsqueeze(-2) @ {a}).tanh()",
    "{a} + ({a} @ x1.unsqueeze(-1)).tanh() @ x1.unsqueeze(-2)",
    "{a} + torch.einsum('bhv,bhk->bhvk', x1, x0).mT",
    "{a} * (W(*h0.shape[1:]) * x0[..., :1, None]).sigmoid()",
    "{a} + h1[..., None, None]",
)
OFF_A_MATRIX = (
    "torch.einsum('bhk,bhkv->bhv', x0, {a})",
    "torch.einsum('bhkv,bhv->bhk', {a}, x1)",
    "{a}.mT @ x0.unsqueeze(-1)",
    "{a}.amax(-2)",
    "{a}.sum((1, 2))",
    "{a}[:, :, 0]",
    "{a}.mean(-1).flatten(1) @ W(x0.shape[1] * x0.shape[2], 4)",
)


def matrix_step(rng):
    """The composer, the shapes of its inputs and of its states, its ys and its next states."""
    heads, keys, values = rng.randint(1, 3), rng.choice((4, 5, 8)), rng.choice((4, 6, 9, 12))
    inputs = {"x0": (heads, keys), "x1": (heads, values)}
    states = {"h0": (heads, keys, values), "h1": (heads,)}
    composer = Composer(rng, inputs | states, {})

    def matrix():
        alike = [name for name, shape in composer.shapes.items() if shape == states["h0"]]
        return rng.choice(alike[-rng.choice((1, 1, 1, 9)) :])

    def add(template, source):
        assert composer.add_line(template, source), template
        return list(composer.shapes)[-1]

    for _ in range(rng.randint(1, 7)):
        family = rng.choice((*[ON_A_MATRIX] * 8, POINTWISE, POINTWISE, CASTS, REDUCTIONS, VIEWS))
        composer.add_line(rng.choice(family), matrix())
    memory = add(rng.choice(("{a}.tanh()", "0.4 * {a}", "0.5 * h0 + {a}.sin()")), matrix())
    ys = [add(rng.choice(OFF_A_MATRIX), rng.choice((memory, matrix()))) for _ in range(2)]
    level = add(rng.choice(("0.5 * h1 + x0.mean(-1)", "{a}.mean((2, 3)).tanh()")), memory)
    return composer, inputs, states, ys[: rng.randint(0, 2)], [memory, level]


def buffer_step(rng):
    """As `matrix_step`. The slots lie along the first feature axis, or along the second."""
    slots, width = rng.choice((3, 7, 16, 33)), rng.choice((1, 1, 2, 5))
    axis = rng.choice((1, 1, 2))
    order, skipped = (1, "") if axis == 1 else (-1, ":, ")
    inputs, states = {"x0": (1, width)[::order]}, {"h0": (slots, width)[::order]}
    composer, versions, values = Composer(rng, inputs | states, {}), ["h0"], ["x0"]
    for _ in range(rng.randint(2, 8)):
        slot = rng.choice(("count", "token", "count + token", "count - 2", "3 * count"))
        if rng.random() < 0.2:
            slot = f"({rng.choice(values)}[:, 0, 0] > 0.137) + count"
        index = f"(({slot}) % {slots}).view(-1, 1, 1).expand_as(x0)"
        rows, value = f"torch.arange(len(x0)), {skipped}({slot}) % {slots}", rng.choice(values)
        mask = f"(torch.arange({slots}) == ({slot})[:, None]).unsqueeze({3 - axis})"
        indices = rows.replace(" :,", " None,")
        tap, pair = rng.randrange(slots), f"{value}, {value}.cos()"
        strided = f"{value}.expand_as(h0)[:, {skipped}{tap}::7]"
        reads = (
            f"({{a}}.gather({axis}, {index}) + {value}).tanh()",
            f"{{a}}[{rows}].unsqueeze({axis}) * {value}",
            f"{{a}}.narrow({axis}, {tap}, 1) * {value}.sin()",
            f"{{a}}[:, {skipped}{tap}::5].sum({axis}, keepdim=True).tanh()",
            f"{{a}}[:, -1:, :1] + {value}",
            f"torch.where({mask}, {{a}}, 0).sum({axis}, keepdim=True)",
        )
        writes = (
            f"{{a}}.scatter({axis}, {index}, {value})",
            f"{{a}}.scatter_add({axis}, {index}, {value})",
            f"torch.ops.aten.index_put({{a}}, [{indices}], {value}.squeeze({axis}))",
            f"torch.where({mask}, {value}, {{a}})",
            f"{{a}}.slice_scatter({value}, {axis}, {tap}, {tap + 1})",
            f"{{a}}.slice_scatter({strided}, {axis}, {tap}, None, 7)",
            f"torch.cat([{value}, {{a}}[:, {skipped}:-1]], {axis})",
            f"torch.cat([{{a}}, {pair}], {axis})[:, {skipped}2:]",
            f"{{a}}.roll({rng.choice((-1, 1, 3))}, {axis})",
        )
        lines, made = rng.choice(((reads, values), (writes, versions)))
        assert composer.add_line(rng.choice(lines), rng.choice(versions[-1:] * 12 + versions))
        made.append(list(composer.shapes)[-1])
    return composer, inputs, states, values[-2:], versions[-1:]
