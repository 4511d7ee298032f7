from pathlib import Path

import pytest

from tests.support.models import save_model
from tests.support.sources import rewrite


@pytest.mark.parametrize("arguments", ["model.name=gptq", "algorithm=distill algorithm.teacher=gptq"])
def test_a_quantisation_that_rlx_cannot_read_is_refused_before_anything_is_written(rlx, small, arguments):
    rewrite(save_model("gptq"), quantization_config={"quant_method": "gptq", "bits": 4})
    assert rlx(*small, *arguments.split(), status=2).count("gptq is quantised with gptq") == 1
    assert not Path("run").exists()
