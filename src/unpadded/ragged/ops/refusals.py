"""Why a function has no rule, and what to write in its place."""

KEEP_THE_STEPS = (
    "Keep the steps where they are: dot-product scores are `keys @ query.unsqueeze(-1)`, and a "
    "weighted sum is `(weights * values).sum(dim=1)`. For a dense tensor, use r.to_padded()."
)

_UNKNOWN = (
    "It has no rule for ragged axes. If it treats each token alone, use "
    "r.with_flat_values(f(r.flat_values)); otherwise call it on r.to_padded()."
)

_REASONS = {
    "bmm baddbmm mm mv dot t T H outer tensordot": (
        f"It would move or contract a ragged axis. {KEEP_THE_STEPS}"
    ),
    "batch_norm": (
        "It would mix sequences, and takes dim 1 for the channels. For statistics over all real "
        "tokens, use r.with_flat_values(norm(r.flat_values)); for each token's own, nn.LayerNorm."
    ),
    "conv1d conv2d conv_transpose1d avg_pool1d max_pool1d adaptive_avg_pool1d adaptive_max_pool1d "
    "instance_norm group_norm interpolate dropout1d dropout2d unfold": (
        "It takes the steps for a dense axis. Pool with r.mean(1) or r.amax(1), shift with "
        "r[:, 1:], or call it on r.to_padded() and return with Ragged.from_padded."
    ),
    "scaled_dot_product_attention multi_head_attention_forward cdist": (
        "It pairs every step with every other. Call it on r.to_padded() with the mask r.mask(), "
        "and return with Ragged.from_padded(result, r.lengths)."
    ),
    "lstm gru rnn_tanh rnn_relu": "Use the layer of the same name in unpadded.nn.",
    "ctc_loss": "Give it r.to_padded(batch_first=False) and r.lengths.",
    "embedding_bag": "Use nn.Embedding, and then r.sum(1) or r.mean(1).",
    "__setitem__ index_put index_put_ masked_scatter": (
        "A Ragged is not assigned to by index. Use r.masked_fill(mask, value), torch.where or "
        "torch.cat, or write to a view: r[i].copy_(x)."
    ),
    "masked_select nonzero": "Select steps with r[mask], or call it on r.flat_values.",
    "grad backward register_hook": "Autograd works on tensors: give it r.flat_values.",
}
_REASON_OF = {name: reason for names, reason in _REASONS.items() for name in names.split()}


def refusal(name: str) -> str:
    return f"{name} does not take a Ragged. {_REASON_OF.get(name, _UNKNOWN)}"
