"""Translation: an LSTM encoder, then While, beam_search, Switch and beam_search_decode."""

WORDS, WIDTH, BEAM, END, LONGEST = 6, 3, 3, 2, 5


def batch(lengths):
    ones = [1] * len(lengths)
    return {
        "source": {"lod": [lengths], "below": WORDS},
        "start_ids": {"lod": [ones, ones], "dtype": "int64", "data": [[0]] * len(lengths)},
        "start_scores": {"lod": [ones, ones], "data": [[0.0]] * len(lengths)},
    }


BATCHES = [batch([3, 1, 4]), batch([2]), batch([1, 5, 2, 2])]


def build(fluid):
    L, P = fluid.layers, fluid.ParamAttr
    source = L.data("source", [1], dtype="int64", lod_level=1)
    start_ids = L.data("start_ids", [1], dtype="int64", lod_level=2)
    start_scores = L.data("start_scores", [1], dtype="float32", lod_level=2)

    def embed(ids):
        return L.embedding(ids, [WORDS, 2], is_sparse=True, param_attr=P("table")) * 3.0

    encoded, _ = L.dynamic_lstm(L.fc(embed(source), 4 * WIDTH) * 2.0, 4 * WIDTH)

    step = L.zeros([1], "int64", force_cpu=True)
    longest = L.fill_constant([1], "int64", LONGEST)
    states = L.array_write(L.sequence_last_step(encoded) * 6.0, step)
    ids, scores = L.array_write(start_ids, step), L.array_write(start_scores, step)
    going = L.less_than(step, longest)
    with L.While(going).block():
        last_ids, last_scores = L.array_read(ids, step), L.array_read(scores, step)
        inherited = L.sequence_expand(L.array_read(states, step), last_scores)
        state = L.fc([inherited, embed(last_ids)], WIDTH, act="tanh")
        probs = L.softmax(L.fc(L.lod_reset(state, last_scores), WORDS) * 3.0)
        best, best_ids = L.topk(probs, BEAM)
        sums = L.elementwise_add(L.log(best), L.reshape(last_scores, [-1]), axis=0)
        next_ids, next_scores = L.beam_search(
            last_ids, last_scores, best_ids, sums, BEAM, END, level=0
        )
        with L.Switch() as switch:
            with switch.case(L.is_empty(next_ids)):
                L.fill_constant([1], "bool", 0, force_cpu=True, out=going)
            with switch.default():
                L.increment(step)
                for value, array in ((state, states), (next_ids, ids), (next_scores, scores)):
                    L.array_write(value, step, array)
                L.less_than(step, longest, cond=going)
    sentences, sentence_scores = L.beam_search_decode(ids, scores, BEAM, END)
    return {"fetch": {"sentences": sentences, "scores": sentence_scores, "steps": step}}
