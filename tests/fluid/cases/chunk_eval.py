"""chunk_eval in its four schemes, with an excluded type, on padded rows, and with no chunks."""


def batch(lengths, guess, truth):
    return {
        "guess": {"lod": [lengths], "dtype": "int64", "data": [[v] for v in guess]},
        "truth": {"lod": [lengths], "dtype": "int64", "data": [[v] for v in truth]},
    }


BATCHES = [
    batch(
        [6, 4, 3], [0, 1, 4, 2, 3, 3, 1, 1, 4, 2, 3, 0, 0], [0, 1, 4, 2, 3, 4, 0, 1, 4, 2, 2, 0, 1]
    ),
    batch([5, 5], [1, 3, 0, 1, 2, 3, 3, 4, 0, 2], [1, 3, 0, 1, 2, 2, 3, 4, 1, 1]),
    batch([3], [4, 4, 4], [0, 1, 4]),
]


def build(fluid):
    L = fluid.layers
    guess, truth = (
        fluid.data(name, [None, 1], "int64", lod_level=1) for name in ("guess", "truth")
    )
    filler = L.fill_constant([1], "int64", 0)
    (padded_guess, lengths), (padded_truth, _) = (
        L.sequence_pad(guess, filler),
        L.sequence_pad(truth, filler),
    )
    results = {  # tag 4 is "outside" in each
        "IOB": L.chunk_eval(guess, truth, "IOB", 2),
        "IOE": L.chunk_eval(guess, truth, "IOE", 2),
        "IOBES": L.chunk_eval(guess, truth, "IOBES", 1),
        "plain": L.chunk_eval(guess, truth, "plain", 4),
        "excluded": L.chunk_eval(guess, truth, "IOB", 2, excluded_chunk_types=[0]),
        "padded": L.chunk_eval(padded_guess, padded_truth, "IOB", 2, seq_length=lengths),
    }
    fetch = {f"{label}_ratios": L.concat(list(found[:3])) for label, found in results.items()}
    fetch.update({f"{label}_counts": L.concat(list(found[3:])) for label, found in results.items()})
    return {"fetch": fetch}
