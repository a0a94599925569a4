import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from tests.support import Spaces, exported, small

VECTOR = spaces.Box(-2, 2, (6,))


def features(function):
    class Extractor(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, function(torch.zeros(1, 6)).shape[1])

        def forward(self, observations):
            return function(observations)

    return {"features_extractor_class": Extractor}


CASES = {
    "normaliser": ({"normalize_observations": True, "activation_fn": nn.ELU}, VECTOR, np.float32, (9, 4)),
    "one-hot codes": ({}, spaces.MultiDiscrete([2, 3]), np.float32, (9, 4)),
    "slice with a step": (features(lambda x: x[:, ::2]), VECTOR, np.float32, (10, 5)),
    "softmax": (features(lambda x: x.view(-1, 2, 3).softmax(1).flatten(1)), VECTOR, np.float32, (13, 7)),
    "float64": ({}, VECTOR, np.float64, (13, 7)),
}


@pytest.mark.parametrize(("options", "space", "dtype", "versions"), CASES.values(), ids=CASES)
def test_file_has_the_oldest_versions_that_its_operators_allow(tmp_path, options, space, dtype, versions):
    model = small(Spaces(space, spaces.Box(-1, 1.1, (1,), dtype)), policy_kwargs=options).learn(12)
    model.export(path := tmp_path / "policy.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert ((file := onnx.load(path)).opset_import[0].version, file.ir_version) == versions
    observations = np.array([space.sample() for _ in range(5)])
    np.testing.assert_allclose(exported(path)(np.float32(observations)), model.predict(observations)[0], atol=1e-5)
