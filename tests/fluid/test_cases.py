"""Programs whose results were recorded with paddlepaddle 1.8.5."""

from pathlib import Path

import pytest

import unpadded.fluid as fluid
from tests.fluid.run_cases import process

CASES = sorted((Path(__file__).parent / "cases").glob("*.py"))
# These mix rows, carry or output sequences, or compute in float16. In any other, a fallback fails.
NOT_NATIVE = {
    "attention_decoder",
    "combined_outer_level",
    "dtypes",
    "inference_everything",
    "memory_init_lod",
    "seed_static_dense",
    "seed_static_lod",
    "seed_step_order",
    "nested_forward",
    "nested_fused_gru",
    "nested_init_grad",
    "step_level0",
    "step_mixed_depths",
}
MAY_FALL_BACK = pytest.mark.filterwarnings("ignore::unpadded.FallbackWarning")
SLOW = {"padded_cells", "inference_everything", "padded_crf_ctc", "padded_stacks", "train_ocr_ctc"}


def marks_of(name):
    return [MAY_FALL_BACK] * (name in NOT_NATIVE) + [pytest.mark.slow] * (name in SLOW)


@pytest.mark.filterwarnings("ignore:.*need_reorder=False", "ignore:dynamic_lstmp applies")
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=marks_of(path.stem)) for path in CASES],
)
def test_a_program_gives_what_paddle_gave(path):
    assert process(fluid, path, record=False) is None
