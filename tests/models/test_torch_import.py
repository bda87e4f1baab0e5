import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxelman as je

torch = pytest.importorskip("torch")
nn = torch.nn
prune = pytest.importorskip("torch.nn.utils.prune")

INPUTS = np.random.default_rng(0).normal(size=(50, 2))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def flat(state):
    pieces = state if isinstance(state, tuple) else (state,)
    return torch.cat([piece.ravel() for piece in pieces]).detach().numpy()


@pytest.mark.parametrize(
    "kind, options, becomes",
    [
        ("RNN", {}, "Elman"),
        ("RNN", {"num_layers": 3, "nonlinearity": "relu"}, "LayeredNetwork"),
        ("GRU", {}, "GatedNetwork"),
        ("GRU", {"num_layers": 2, "bias": False, "dropout": 0.5}, "GatedNetwork"),
        ("LSTM", {}, "GatedNetwork"),
        ("LSTM", {"num_layers": 2, "proj_size": 2}, "GatedNetwork"),
    ],
)
def test_fifty_steps_equal_pytorch(kind, options, becomes):
    module = getattr(nn, kind)(2, 3, **options).double().eval()
    readout = nn.Linear(options.get("proj_size", 3), 4).double()
    hidden, end = module(torch.tensor(INPUTS))
    network = je.from_torch(module, readout)
    assert type(network).__name__ == becomes
    for outputs, state in (
        network(INPUTS),
        je.AbstractNetwork.unroll(network, INPUTS, network.rest_state),
    ):
        assert_allclose(outputs, readout(hidden).detach(), atol=1e-13)
        assert_allclose(state, flat(end), atol=1e-13)


def test_a_cell_equals_pytorch():
    cell, state = nn.LSTMCell(2, 3).double(), None
    for u in torch.tensor(INPUTS):
        state = cell(u, state)
    assert_allclose(je.from_torch(cell)(INPUTS)[1], flat(state), atol=1e-13)


def test_float32_gradients_equal_pytorch(float32):
    module = nn.GRU(2, 3, 2)
    module(torch.tensor(INPUTS).float())[0].square().sum().backward()
    gradient = jax.jit(jax.grad(lambda net: (net(INPUTS)[0] ** 2).sum()))(je.from_torch(module))
    for key, parameter in module.named_parameters():
        name, layer = key.split("_l")
        assert_allclose(getattr(gradient.layers[int(layer)], name), parameter.grad, atol=1e-4)


def test_a_batch_of_gated_networks_equals_its_members():
    network = je.from_torch(nn.LSTM(2, 3, 2), nn.Linear(3, 1))
    gains = np.linspace(1, 0, 64)[:, None, None]
    weight = gains * np.asarray(network.layers[1].weight_hh)
    batch = eqx.tree_at(lambda network: network.layers[1].weight_hh, network, weight)
    assert_allclose(batch(INPUTS)[0][0], network(INPUTS)[0], atol=1e-13)


def test_all_forms_of_the_weights_give_the_same_network():
    model = nn.ModuleDict({"rnn": nn.RNN(2, 3, nonlinearity="relu"), "fc": nn.Linear(3, 2)})
    expected = je.from_torch(model.rnn, model.fc)
    arrays = {key: value.numpy() for key, value in model.state_dict().items()}
    for weights, readout in [
        (model.state_dict(), "fc"),
        (arrays, "fc"),
        (model.rnn.state_dict(), model.fc.state_dict()),
        (dict(model.rnn.named_parameters()), (model.fc.weight, model.fc.bias)),
    ]:
        assert eqx.tree_equal(je.from_torch(weights, readout, nonlinearity="relu"), expected)
    assert repr(je.from_torch(arrays, "fc").activation) == "tanh"
    assert_allclose(je.from_torch(model.rnn, [[1, 2, 3], [4, 5, 6]]).C, [[1, 2, 3], [4, 5, 6]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_the_weights_are_exact_copies(dtype):
    module = nn.RNN(2, 3).to(getattr(torch, dtype))
    expected = module.weight_hh_l0.detach().double().numpy().copy()
    network = je.from_torch(module)
    module.weight_hh_l0.data.zero_()
    assert np.array_equal(network.A, expected)


REPARAMETRISATIONS = {
    "orthogonal": nn.utils.parametrizations.orthogonal,
    "weight_norm": nn.utils.parametrizations.weight_norm,
    "spectral_norm": nn.utils.parametrizations.spectral_norm,
    "weight_norm hook": nn.utils.weight_norm,
    "spectral_norm hook": nn.utils.spectral_norm,
    "pruning hook": lambda module, name: prune.l1_unstructured(module, name, 0.4),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", REPARAMETRISATIONS)
def test_reparametrised_weights_are_those_of_the_next_call(name, precision):
    model = nn.ModuleDict({"rnn": nn.GRU(2, 3), "fc": nn.Linear(3, 4)}).double().eval()
    REPARAMETRISATIONS[name](model.rnn, "weight_hh_l0")
    REPARAMETRISATIONS[name](model.fc, "weight")
    for parameter in model.parameters():  # as an optimiser does, after the last forward pass
        parameter.data += 0.3 * torch.randn_like(parameter)
    networks = [je.from_torch(model.rnn, model.fc)]
    if name.endswith("hook"):
        networks.append(je.from_torch(model.state_dict(), "fc"))
    else:
        with pytest.raises(ValueError, match="parametrization.*pass the module"):
            je.from_torch(model.state_dict(), "fc")
    expected = model.fc(model.rnn(torch.tensor(INPUTS))[0]).detach()
    for network in networks:
        assert_allclose(network(INPUTS)[0], expected, atol=500 * np.finfo(precision).eps)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module."])
def test_a_readout_is_found_within_wrappers(prefix):
    model = nn.ModuleDict({"rnn": nn.GRU(2, 3), "fc": nn.Linear(3, 4)})
    wrapped = je.from_torch(model.state_dict(prefix=prefix), readout="fc")
    assert eqx.tree_equal(wrapped, je.from_torch(model.rnn, model.fc))


def altered(change, module=None):
    module = nn.GRU(2, 3) if module is None else module
    change(module)
    return module


def with_hook(module):
    return altered(lambda m: m.register_forward_hook(lambda _, x, y: 2 * y), module)


def spectral(normalise):
    return lambda: normalise(nn.GRU(2, 3), "weight_hh_l0")


def dropping(module):
    nn.utils.parametrize.register_parametrization(module, "weight_hh_l0", nn.Dropout())


class Residual(nn.GRU):
    def forward(self, inputs):
        return inputs + super().forward(inputs)[0]


def edited(**changes):
    tensors = nn.GRU(2, 3, 2).state_dict() | changes
    return {key: value for key, value in tensors.items() if value is not None}


@pytest.mark.parametrize(
    "build, options, message",
    [
        (lambda: nn.GRU(2, 3, bidirectional=True), {}, "bidirectional"),
        (lambda: nn.RNN(2, 3, bidirectional=True).state_dict(), {}, "bidirectional"),
        (lambda: nn.LSTM(2, 3, 2, dropout=0.1), {}, r"dropout.*\.eval\(\)"),
        (lambda: Residual(3, 3), {}, "is a Residual"),
        (lambda: altered(lambda m: setattr(m, "forward", abs)), {}, "its own forward"),
        (lambda: altered(lambda m: m.register_forward_pre_hook(max)), {}, "pre-hook max"),
        (lambda: with_hook(nn.GRUCell(2, 3)), {}, "GRUCell has the forward hook"),
        (lambda: nn.GRU(2, 3), {"readout": with_hook(nn.Linear(3, 1))}, "Linear has the forward"),
        (spectral(nn.utils.spectral_norm), {}, r"spectral_norm.*\.eval\(\)"),
        (spectral(nn.utils.parametrizations.spectral_norm), {}, r"spectral_norm.*\.eval\(\)"),
        (lambda: altered(dropping), {}, "another weight_hh_l0 in each call"),
        (lambda: nn.GRU(2, 3), {"readout": "fc"}, "has no such part"),
        (lambda: edited(**{"a.fc.weight": 0, "b.fc.weight": 0}), {"readout": "fc"}, "any of a.fc"),
        (lambda: nn.Sequential(nn.GRU(2, 3)), {}, "is a Sequential"),
        (lambda: nn.RNN(2, 3), {"nonlinearity": "relu"}, "uses 'tanh'"),
        (lambda: nn.GRU(2, 3), {"nonlinearity": "relu"}, "always uses tanh"),
        (lambda: nn.GRU(2, 3), {"readout": nn.Linear(4, 1)}, r"readout has shape \(1, 4\)"),
        (lambda: nn.GRU(2, 3), {"readout": nn.ReLU()}, "readout is a ReLU"),
        (lambda: edited(**{"norm.weight": torch.ones(3)}), {}, "holds norm.weight"),
        (lambda: edited(**{"other.weight_hh_l0": torch.ones(3, 3)}), {}, "2 recurrent modules"),
        (lambda: edited(bias_hh_l1=None), {}, "lacks bias_hh_l1"),
        (lambda: edited(weight_ih_l1=torch.ones(9, 2)), {}, "weight_ih_l1 has shape"),
        (lambda: edited(weight_hh_l0=torch.ones(6, 3)), {}, "weight_hh_l0 has shape"),
        (lambda: {}, {}, "0 recurrent modules"),
    ],
)
def test_what_cannot_be_imported_faithfully_is_refused_by_name(build, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        je.from_torch(build(), **options)
