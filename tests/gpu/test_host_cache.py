"""Histories that come back from host memory on the side stream, while another one decodes."""

import pytest
import torch

from tests.engine.test_host_cache import assert_replies_come_back
from tests.gpu.test_engine import HYBRID, gpu_engine

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options", [{}, HYBRID | {"quantization": "fp8"}], ids=["attention", "hybrid"]
)
def test_replies_from_host_memory_equal_those_that_never_left(options):
    sizes = {"max_total_tokens": 40960, "max_num_seqs": 8, "enable_prefix_caching": True}
    engine = gpu_engine(**options | sizes)
    engine.runner.cache.view(torch.uint8).fill_(255)  # NaN in every type.
    launch, cache, beside_a_restore = engine.runner.launch, engine.scheduler.cache, []

    def recording(plan):
        beside_a_restore.append(bool(cache._arriving) and not plan.after)
        return launch(plan)

    engine.runner.launch = recording
    # In BF16, a row's logits differ by a few hundredths with the step that it shares.
    assert_replies_come_back(engine, 12005, num_sessions=6, stream_length=200, tolerance=0.1)
    assert any(beside_a_restore)
