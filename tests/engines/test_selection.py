"""Whatever a user does to the modules and optimisers, the next update and prediction are those of SB3."""

import copy
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.envs import FakeImageEnv
from stable_baselines3.td3.policies import TD3Policy
from torch import nn
from torch.nn.utils import parametrizations, prune

from sb3_td3x.engines.selection import PredictionBinding
from tests.support import NETWORKS, Ledger, Spaces, assert_train_alike, feed, small, twins

PROBE = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)


def halved(state):
    return {key: value / 2 for key, value in state.items()}


def set_parameters(model):
    parameters = copy.deepcopy(model.get_parameters())
    for state in parameters["critic.optimizer"]["state"].values():
        state["exp_avg"] *= -3
    model.set_parameters(parameters | {"policy": halved(parameters["policy"])})


def new_optimizer(kind, **options):
    def edit(model):
        for network in (model.actor, model.critic):
            network.optimizer = kind(network.parameters(), **options)

    return edit


def swap_layer(model):
    model.actor.mu[2] = nn.Linear(12, 9)
    model.actor.optimizer = torch.optim.Adam(model.actor.parameters())


def swap_actor(model):
    model.actor = model.policy.actor = model.policy.make_actor()
    model.actor.optimizer = torch.optim.Adam(model.actor.parameters())


def swap_activation(kind):
    def edit(model):
        for actor in (model.actor, model.actor_target):
            actor.mu[1] = kind()

    return edit


def insert_norm(place, **options):
    def edit(model):
        for network in (*model.critic.q_networks, *model.critic_target.q_networks, *(a.mu for a in actors(model))):
            network.insert(place, nn.LayerNorm(12, **options))

    return edit


def transpose_memory(model):
    weight = model.actor.mu[2].weight
    weight.data = weight.data.T.contiguous().T


def replace_average(model):
    for state in model.actor.optimizer.state.values():
        state["exp_avg"] = torch.ones_like(state["exp_avg"])


def clip_before_step(optimizer, *_):
    nn.utils.clip_grad_value_(optimizer.param_groups[0]["params"], 1e-9)


def replace_forward(model):
    layer = model.actor.mu[0]
    layer.forward = lambda inputs: nn.functional.linear(-inputs, layer.weight, layer.bias)


def train_by_hand(model):
    model.actor.optimizer.zero_grad()
    model.actor(torch.from_numpy(PROBE)).square().sum().backward()
    model.actor.optimizer.step()


def copy_networks(copier):
    def edit(model):
        model.policy = copier(model.policy)
        model._create_aliases()

    return edit


STAY_COMPILED = {
    "load_state_dict": lambda model: model.policy.load_state_dict(halved(model.policy.state_dict())),
    "set_parameters": set_parameters,
    "load_from_vector": lambda model: model.policy.load_from_vector(model.policy.parameters_to_vector() / 2),
    "data in place": lambda model: model.actor.mu[0].weight.data.mul_(-2),
    "data replaced": lambda model: setattr(model.critic.qf1[2].weight, "data", torch.ones(9, 12) / 9),
    "target data replaced": lambda model: setattr(model.actor_target.mu[4].bias, "data", torch.ones(1)),
    "to and back": lambda model: model.policy.to(torch.float64).to(torch.float32),
    "deepcopy": copy_networks(copy.deepcopy),
    "pickle": copy_networks(lambda policy: pickle.loads(pickle.dumps(policy))),
    "share_memory": lambda model: model.policy.share_memory(),
    "lr": lambda model: setattr(model, "lr_schedule", lambda _: 0.02),
    "tau": lambda model: setattr(model, "tau", 0.5),
    "gamma": lambda model: setattr(model, "gamma", 0.1),
    "policy_delay": lambda model: setattr(model, "policy_delay", 1),
    "betas": lambda model: model.critic.optimizer.param_groups[0].update(betas=(0.1, 0.5), weight_decay=0.5),
    "new Adam": new_optimizer(torch.optim.Adam, eps=0.1),
    "AdamW": new_optimizer(torch.optim.AdamW, weight_decay=3.0),
    "state cleared": lambda model: model.critic.optimizer.state.clear(),
    "state replaced": replace_average,
    "layer swapped": swap_layer,
    "actor swapped": swap_actor,
    "activation swapped": swap_activation(nn.Tanh),
    "LayerNorm inserted": insert_norm(1, elementwise_affine=False),
    "step by hand": train_by_hand,
}
FALL_BACK = {
    "SGD": (new_optimizer(torch.optim.SGD, lr=0.1), "SGD"),
    "amsgrad": (new_optimizer(torch.optim.Adam, amsgrad=True), "amsgrad"),
    "maximize": (lambda model: model.actor.optimizer.param_groups[0].update(maximize=True), "maximize"),
    "SiLU": (swap_activation(nn.SiLU), "SiLU"),
    "another ELU": (swap_activation(lambda: nn.ELU(alpha=3)), "alpha"),
    "LayerNorm after ReLU": (insert_norm(2, elementwise_affine=False), "does not follow"),
    "LayerNorm with parameters": (insert_norm(1), "has parameters"),
    "module appended": (lambda model: model.actor.mu.append(nn.Softsign()), "Softsign"),
    "extractor swapped": (lambda model: setattr(model.actor, "features_extractor", nn.Tanh()), "target differs"),
    "critics reordered": (lambda model: model.critic.q_networks.reverse(), "reordered"),
    "frozen layer": (lambda model: model.critic.qf0[0].requires_grad_(False), "frozen"),
    "frozen actor": (lambda model: model.actor.requires_grad_(False), "frozen"),
    "strides": (transpose_memory, "contiguous"),
    "new parameter": (lambda model: setattr(model.actor.mu[4], "bias", nn.Parameter(torch.ones(1))), "optimiser's"),
    "forward hook": (lambda model: model.actor.mu[1].register_forward_hook(lambda _m, _i, out: out + 1), "hook"),
    "pre-hook": (lambda model: model.critic_target.qf0.register_forward_pre_hook(lambda _, x: x[0] * 9), "hook"),
    "backward hook": (lambda model: model.actor.mu.register_full_backward_pre_hook(lambda _, g: (-g[0],)), "hook"),
    "tensor hook": (lambda model: model.critic.qf0[2].weight.register_hook(torch.neg), "hook"),
    "optimiser hook": (lambda model: model.critic.optimizer.register_step_pre_hook(clip_before_step), "hook"),
    "forward replaced": (replace_forward, "forward"),
    "pruned": (lambda model: [prune.l1_unstructured(a.mu[0], "weight", 0.5) for a in actors(model)], "hook"),
    "parametrised": (lambda model: [parametrizations.weight_norm(a.mu[0]) for a in actors(model)], "Parametrized"),
}


def actors(model):
    return model.actor, model.actor_target


def edited_twins(edit):
    ours, theirs = twins(Ledger(), tau=0.1)
    assert_train_alike(ours, theirs, updates=2)
    ours.predict(PROBE)
    results = []
    for model in (ours, theirs):
        torch.manual_seed(1)
        results.append(edit(model))
    return ours, theirs, results


def assert_behave_alike(ours, theirs):
    for _ in range(2):
        for probe in (PROBE, PROBE[0]):
            np.testing.assert_allclose(ours.predict(probe)[0], theirs.predict(probe)[0], atol=2e-5)
        assert_train_alike(ours, theirs, updates=2)


@pytest.mark.parametrize("name", STAY_COMPILED)
def test_edit_is_honoured_by_the_compiled_engine(name):
    ours, theirs, _ = edited_twins(STAY_COMPILED[name])
    assert_behave_alike(ours, theirs)
    assert ours.engine_name == "compiled"


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", FALL_BACK)
def test_edit_sends_the_model_to_autograd_with_a_reason(name):
    edit, reason = FALL_BACK[name]
    ours, theirs, _ = edited_twins(edit)
    assert_behave_alike(ours, theirs)
    assert ours.engine_name == "autograd"
    assert reason in ours.engine_reason


@pytest.mark.parametrize("name", ["forward hook", "tensor hook", "optimiser hook"])
def test_removing_a_hook_brings_the_compiled_engine_back(name):
    ours, theirs, handles = edited_twins(FALL_BACK[name][0])
    assert_behave_alike(ours, theirs)
    for handle in handles:
        handle.remove()
    assert_behave_alike(ours, theirs)
    assert ours.engine_name == "compiled"


@pytest.mark.parametrize(
    ("edit", "name"), [(swap_activation(nn.ELU), "alpha"), (STAY_COMPILED["LayerNorm inserted"], "eps")]
)
def test_edit_of_a_layers_constant_is_honoured(edit, name):
    ours, theirs, _ = edited_twins(edit)
    assert_behave_alike(ours, theirs)
    assert ours.engine_name == "compiled"
    for actor in (*actors(ours), *actors(theirs)):
        setattr(actor.mu[1], name, 5.0)
    assert_behave_alike(ours, theirs)


def test_global_hook_is_honoured():
    ours, theirs, _ = edited_twins(lambda _: None)
    with nn.modules.module.register_module_forward_hook(lambda m, _, out: out / 2 if type(m) is nn.ReLU else None):
        assert_behave_alike(ours, theirs)
        assert "global" in ours.engine_reason


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copied_model_trains_alone_and_as_sb3_does(copier):
    ours, theirs, _ = edited_twins(lambda _: None)
    del ours.replay_buffer.sample
    twin, before = copier(ours), copy.deepcopy(ours.policy.state_dict())
    for model in (twin, theirs):
        feed(model, 16, seed=5)
    assert_behave_alike(twin, theirs)
    assert twin.engine_name == "compiled"
    torch.testing.assert_close(ours.policy.state_dict(), before, rtol=0, atol=0)


def test_gradients_are_left_on_the_parameters():
    ours, theirs, _ = edited_twins(lambda model: model.policy.zero_grad())
    assert_train_alike(ours, theirs, updates=2)
    found, expected = ([parameter.grad for parameter in model.actor.parameters()] for model in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_other_dtype_is_left_to_torch():
    model = small()
    model.policy.double()
    assert (model.engine_name, model.engine_reason) == ("autograd", "a tensor is torch.float64, not float32")


def test_forcing_the_compiled_engine_gives_the_reason():
    with pytest.raises(ValueError, match=r"engine='compiled'.*SiLU"):
        small(engine="compiled", policy_kwargs={"activation_fn": nn.SiLU})
    model = small(engine="compiled").learn(12)
    model.actor.requires_grad_(False)
    with pytest.raises(ValueError, match="frozen"):
        model.train(1)


def test_verbose_prints_each_choice_once(capsys):
    model = small(verbose=1).learn(14)
    model.engine = "autograd"
    model.learn(4)
    lines = [line.split(":")[0] for line in capsys.readouterr().out.splitlines() if "engine" in line]
    assert lines == ["Using the compiled engine", "Using the autograd engine"]


@pytest.mark.parametrize(
    ("policy", "env"),
    [
        ("CnnPolicy", FakeImageEnv(screen_height=36, screen_width=36, discrete=False)),
        ("MlpPolicy", FakeImageEnv(screen_height=4, screen_width=4, discrete=False)),
        ("MlpPolicy", Spaces(spaces.Discrete(4))),
        ("MultiInputPolicy", Spaces(spaces.Dict(a=spaces.MultiDiscrete([2, 3]), b=spaces.Box(0, 1, (2,))))),
    ],
)
def test_images_and_discrete_observations_train_as_on_autograd(policy, env):
    ours, reference = (
        small(env, policy, engine=engine, policy_kwargs={"optimizer_kwargs": {"eps": 1e-4}})
        for engine in ("auto", "autograd")
    )
    reference.learn(10)
    ours.replay_buffer = reference.replay_buffer
    for model in (ours, reference):
        model.set_random_seed(1)
    assert_train_alike(ours, reference, updates=4)
    assert ours.engine_name == "compiled"
    assert "call by call, since an observation is an image, or is discrete" in ours.engine_reason


def test_sb3s_own_networks_train_on_autograd():
    model = small(Ledger(), type("Mine", (TD3Policy,), {}))
    before = {name: getattr(model, name).parameters_to_vector() for name in NETWORKS}
    model.learn(14)
    assert model.engine_name == "autograd"
    assert all((getattr(model, name).parameters_to_vector() != before[name]).any() for name in NETWORKS)


@given(
    space=st.sampled_from(
        [
            spaces.Box(-9, 9, (3,), np.float64),
            spaces.Box(-9, 9, (2, 5), np.int32),
            spaces.MultiBinary(4),
            spaces.Dict([("z", spaces.Box(-1, 1, (2, 2))), ("a", spaces.MultiBinary(3))]),
        ]
    ),
    rows=st.sampled_from([None, 1, 4, 5, 1024, 2500]),
)
def test_predict_matches_the_torch_policy(space, rows):
    model = small(Spaces(space, spaces.Box(-3, 7, (2, 3))))
    samples = [space.sample() for _ in range(rows or 1)]
    stacked = {key: np.stack([s[key] for s in samples]) for key in "az"} if isinstance(space, spaces.Dict) else samples
    observation = samples[0] if rows is None else stacked
    assert PredictionBinding("auto", model.policy).predict(observation) is not None
    np.testing.assert_allclose(
        model.predict(observation)[0], model.policy.predict(observation)[0], atol=1e-5, strict=True
    )


@pytest.mark.parametrize(("observation", "message"), [(np.zeros(4), "shape"), ((np.zeros(3), {}), "tuple")])
def test_predict_refuses_bad_observations_as_sb3_does(observation, message):
    with pytest.raises(ValueError, match=message):
        small().predict(observation)
