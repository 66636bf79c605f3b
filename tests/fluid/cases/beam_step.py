"""One beam_search call, with beam 2 and end id 0, on candidates written out by hand."""


def batch(lod, pre_ids, pre_scores, ids, scores):
    return {
        "pre_ids": {"lod": lod, "dtype": "int64", "data": [[v] for v in pre_ids]},
        "pre_scores": {"lod": lod, "data": [[v] for v in pre_scores]},
        "ids": {"lod": lod, "dtype": "int64", "data": ids},
        "scores": {"lod": lod, "data": scores},
    }


TWO_BY_TWO = [[2, 2], [1, 1, 1, 1]]
IDS = [[4, 2, 5], [2, 1, 3], [3, 5, 2], [0, 2, 1]]
SCORES = [[0.5, 0.3, 0.2], [0.6, 0.25, 0.1], [0.1, 0.15, 0.05], [0.4, 0.7, 0.35]]
BATCHES = [
    # Each prefix of source 0 wins once; the second prefix of source 1 wins twice.
    batch(TWO_BY_TWO, [1, 2, 3, 4], [0.1, 0.2, 0.3, 0.4], IDS, SCORES),
    # An ended prefix competes with its old score: it stays in source 0 and loses in source 1.
    batch(TWO_BY_TWO, [0, 2, 0, 4], [0.55, 0.2, 0.3, -0.4], IDS, SCORES),
    # Source 0 has ended, so it is dropped.
    batch(TWO_BY_TWO, [0, 0, 3, 4], [0.1, 0.2, 0.3, 0.4], IDS, SCORES),
    # Source 0 was dropped earlier, and the last level is the previous step's.
    batch([[2, 2], [0, 0, 2, 0]], [3, 4], [0.3, 0.4], IDS[2:], SCORES[2:]),
    # Everything has ended.
    batch([[1], [2]], [0, 0], [0.3, 0.4], IDS[2:], SCORES[2:]),
]


def build(fluid):
    L = fluid.layers
    pre_ids = fluid.data("pre_ids", [None, 1], "int64", lod_level=2)
    pre_scores = fluid.data("pre_scores", [None, 1], "float32", lod_level=2)
    ids = fluid.data("ids", [None, 3], "int64", lod_level=2)
    scores = fluid.data("scores", [None, 3], "float32", lod_level=2)
    fetch = {}
    for label, candidates, is_accumulated in (("summed", ids, True), ("columns", None, False)):
        found = L.beam_search(
            pre_ids,
            pre_scores,
            candidates,
            scores,
            2,
            0,
            is_accumulated=is_accumulated,
            return_parent_idx=True,
        )
        fetch.update(zip((f"{label}_ids", f"{label}_scores", f"{label}_parents"), found))
        fetch[f"{label}_empty"] = L.is_empty(found[0])
    return {"fetch": fetch}
