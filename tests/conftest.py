import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def one_thread():
    """Tests run in two processes at once. Those about threads ask for more."""
    torch.set_num_threads(1)


@pytest.fixture(params=["compiled", "autograd"])
def engine(request):
    return request.param
