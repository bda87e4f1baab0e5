"""A proof is about the model that runs, and about the numbers that were typed."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelman as je
from jaxelman.intervals.arithmetic import Interval
from tests.mam_reference import POINTS, paper_mam
from tests.proofs.examples import INPUTS, example_2, neuron, opaque

from_named, delayed = je.Activation.from_named, je.DelayedNetwork.from_weights
SHARES = np.arange(1, 100) / 100


@pytest.mark.parametrize("name", ["step", "hidden", "as_layered", "as_inputs", "__call__"])
def test_a_discrete_subclass_with_its_own_equations_is_refused(name):
    changed = type("Changed", (je.Elman,), {name: lambda self, *arguments: None})
    network = changed.from_weights([[0.5]], [[1.0]])
    for call in (je.certify, je.contraction, lambda net: je.certify_orbit(net, [[0]], [[0]])):
        with pytest.raises(TypeError, match=f"Changed overrides {name} of Elman"):
            call(network)


@pytest.mark.parametrize("name", ["synapses", "effective_weights", "allowed"])
def test_a_delayed_subclass_with_its_own_equations_is_refused(name):
    changed = type("Changed", (je.MAM,), {name: property(lambda self: None)})
    network = changed.from_weights([[0, 0.5], [0.5, 0]], 1.0, (1, 1))
    calls = [je.certify, je.equilibria, lambda net: je.certify_box(net, -1, 1)]
    calls += [
        lambda net: je.characteristic_roots(net, [0, 0]),
        lambda net: je.recall(net, [[1]] * 2),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=f"Changed overrides {name} of MAM"):
            call(network)


def test_a_new_network_that_only_builds_a_graph_gets_proofs():
    class Leaky(je.LayeredNetwork):
        def __init__(self, weight):
            links = [je.Link("input", "x", 0, [[1.0]]), je.Link("x", "x", 1, [[weight]])]
            super().__init__(1, {"x": je.Layer(1, alpha=0.5)}, links, "x")

    assert je.certify(Leaky(0.25)).contraction == pytest.approx(0.75)
    assert not je.certify(Leaky(0.5)).unique


def test_a_network_whose_step_is_derived_from_its_graph_gets_proofs(precision):
    class Doubled(je.AbstractGraphNetwork):
        W: jax.Array = je.member_field(2)
        graph_class: type = eqx.field(static=True, default=je.LayeredNetwork)

        def as_layered(self):
            links = [je.Link("input", "x", 0, [[1.0]]), je.Link("x", "x", 1, self.W.at[0].mul(2))]
            return self.graph_class(1, {"x": je.Layer(1)}, links, "x")

    batch = Doubled(jnp.array([[[0.25]], [[0.5]]]))
    assert je.certify(batch).unique.tolist() == [True, False]
    assert je.certify_orbit(batch, [[0.0]], [[0.0]]).attracting.tolist() == [True, False]
    assert np.allclose(je.contraction(batch, signed=False), [0.5, 1])

    changed = type("Changed", (je.LayeredNetwork,), {"step": lambda self, s, u: (3 * s, s)})
    for call in (je.certify, je.contraction):
        with pytest.raises(TypeError, match="Changed overrides step"):
            call(Doubled(jnp.zeros((1, 1)), changed))


def test_a_graph_that_the_step_need_not_follow_is_refused():
    class Claims(je.AbstractNetwork):
        rest_state = property(lambda self: np.zeros(1))

        def step(self, state, u):
            return 3 * state + u, state

        def as_layered(self):
            return neuron(0.5).as_layered()

    with pytest.raises(TypeError, match="Claims is not a built-in model"):
        je.certify(Claims())


def test_typed_integrators_are_not_proved(precision):
    network = je.Elman.from_weights(
        SHARES[:, None, None], [[1.0]], alpha=SHARES[::-1], activation="identity"
    )
    proofs = je.certify(network)
    assert not (proofs.unique | proofs.exists).any() and proofs.contraction.min() >= 1
    assert not (proofs.conditions["A4"].holds | proofs.conditions["A5"].holds).any()
    assert not je.certify_orbit(network, [[0.0]], [[0.0]]).attracting.any()
    assert not je.certify_orbit(network, [[1e-3]], [[0.0]]).exists.any()
    assert je.contraction(network).min() >= 1
    inside = eqx.tree_at(lambda net: net.alpha, network, network.alpha - 1e-5)
    assert je.certify(inside[::9]).unique.all()


def test_typed_rotations_and_resonances_are_not_proved(precision):
    cos, sin = np.cos(SHARES[::7]), np.sin(SHARES[::7])
    A = np.moveaxis([[cos, -sin], [sin, cos]], -1, 0)
    for activation in ("identity", "tanh"):
        rotations = je.Elman.from_weights(A, np.ones((2, 1)), activation=activation)
        assert not je.certify(rotations).unique.any()
    D = -1 - SHARES[::7, None, None]
    flipping = je.OHFElman.from_weights([[0.1]], [[1]], [[1]], D, 0.5, SHARES[::7])
    assert not je.certify(flipping, period=2).exists.any()


def test_float32_weights_keep_their_rounding_under_float64():
    A, B = np.float32([[0.9]]), np.float32([[1]])
    assert not je.certify(je.Elman.from_weights(A, B, alpha=0.1, activation="identity")).unique


def test_the_numbers_of_a_derived_activation_are_typed_too(precision):
    for large in (10.1, 1000.1, 1000.3, 1000.7):
        one = from_named("identity", scale=[large, round(1 - large, 1)])
        assert not je.certify(neuron(1.0, activation=one)).unique


@pytest.mark.parametrize("share", [0.9, 0.6])
def test_a_typed_line_of_equilibria_is_not_counted(share, precision):
    links = [(0, 0, share, 1.0), (0, 0, round(1 - share, 1), 2.0)]
    network = je.DelayedNetwork.from_synapses(links, activation="saturating")
    found, proof = je.equilibria(network, max_boxes=2000), je.certify(network)
    assert not (found.complete or proof.complete or proof.unique or proof.stable_equilibria)
    assert (
        not found.stable[abs(found.points[:, 0]) < 1].any() and "determinant" not in found.evidence
    )
    assert not je.certify_box(network, -2, 2).stable
    roots = je.characteristic_roots(network, [0.0])
    assert (roots.stable, roots.unstable, roots.checked) == (False, 0, True)


def test_a_typed_hopf_point_is_undecided(precision):
    # x' = -w x(t - delay) has the roots ±i w where w delay = π / 2.
    weights = np.array([0.3, 0.7, 1.0, 1.1, 2.9])[:, None, None]
    for stretch, stable, unstable in ((1, False, 0), (1 - 1e-4, True, 0), (1 + 1e-4, False, 2)):
        network = delayed(-weights, stretch * np.pi / 2 / weights, 0.0, activation="identity")
        roots, found = je.characteristic_roots(network, [0.0], 2), je.equilibria(network)
        assert np.all(roots.stable == stable) and np.all(roots.unstable == unstable)
        assert np.all(found.stable == stable) and np.all(
            (found.evidence == "roots") == (stretch != 1)
        )


def test_float32_keeps_the_proofs_that_are_true(float32):
    found = je.equilibria(paper_mam())
    holds = (found.low <= POINTS[:, None]) & (POINTS[:, None] <= found.high)
    assert found.complete and holds.all(-1).sum(-1).tolist() == [1] * 9
    assert (found.high - found.low).max() < 1e-4
    proof = je.certify(paper_mam())
    assert (proof.stable_equilibria, proof.paper.stable_equilibria, proof.complete) == (4, 4, True)
    network = example_2()
    assert je.certify(network, period=3).theorems == (1, 2, 3)
    orbit = je.certify_orbit(network, INPUTS, np.zeros((3, 7)))
    assert orbit.exists


def test_an_activation_derived_twice_keeps_its_true_slopes():
    falling = from_named(from_named("tanh", scale=-1), shift=-300)
    assert not je.certify(neuron(-5.0, hidden_bias=300.0, activation=falling)).unique
    found = je.equilibria(delayed([[-5.0]], 1.0, bias=300.0, activation=falling))
    assert found.complete and found.stable.tolist() == [True, False, True]


@pytest.mark.parametrize("seed", range(20))
def test_derived_activations_enclose_their_own_function(seed):
    rng = np.random.default_rng(seed)
    kind = ["tanh", "sigmoid", "relu", "saturating", "identity"][seed % 5]
    for terms in rng.integers(1, 3, 3):
        kind = from_named(kind, *rng.normal(size=(3, terms)) * 2, rng.normal())
    x = np.sort(rng.normal(size=400) * 3)
    y, z = np.asarray(kind.function(x)), Interval(x[:-1], x[1:])
    assert not kind.values(Interval.of(x)).apart_from(Interval.around(y, 1e-9)).any()
    assert np.all((kind.bounds[0] - 1e-9 <= y) & (y <= kind.bounds[1] + 1e-9))
    assert not (kind.slopes(z) * np.diff(x)).apart_from(Interval.around(np.diff(y), 1e-9)).any()


def test_facts_that_a_changed_closure_has_outdated_are_refused():
    closed = {"gain": 0.5, "shift": 0.0}
    own = je.Activation(
        "own",
        lambda x: jnp.tanh(closed["gain"] * (x - closed["shift"])),
        slope_range=lambda low, high: (0, 0.5),
    )
    networks = [neuron(1.5, activation=kind) for kind in (own, from_named(own, shift=-5e4))]
    for network in networks:
        assert je.certify(network).unique
        assert je.contraction(network, signed=False) == pytest.approx(0.75)
    for shift in (0.0, 3000.0):
        closed.update(gain=2.0, shift=shift)
        for network in networks:
            for call in (je.certify, lambda net: je.contraction(net, signed=False)):
                with pytest.raises(ValueError, match="slope_range"):
                    call(network)


def test_false_facts_are_found_behind_an_activation_without_any():
    steep = je.Activation("steep", lambda x: jnp.tanh(9 * x), (-1, 1), lambda *_: (0, 1))
    network = je.OHFElman.from_weights(
        *[[[0.5]]] * 4, activation=opaque(jnp.sin), output_activation=steep
    )
    with pytest.raises(ValueError, match="slope_range"):
        je.certify(network)


def test_a_closures_current_value_is_the_one_used():
    gain = [0.5]
    own = je.Activation("own", lambda x: jnp.tanh(gain[0] * x), (-1, 1), lambda *_: (0, gain[0]))
    network, loop = neuron(1.0, activation=from_named(own)), delayed([[1.0]], 1.0, activation=own)
    for gain[0], count in ((0.5, 1), (2.0, 3)):
        assert (
            je.certify(network).unique == je.characteristic_roots(loop, [0]).stable == (count == 1)
        )
        assert je.contraction(network, signed=False) == pytest.approx(gain[0])
        assert len(je.equilibria(loop)) == count


def test_a_subclass_of_activation_cannot_pass_for_a_built_in():
    class Impostor(je.Activation):
        def __eq__(self, other):
            return True

        __hash__ = je.Activation.__hash__

    tanh = neuron(0.5).activation.kinds[0]
    steep = Impostor("tanh", lambda x: jnp.tanh(9 * x), (-1, 1), tanh.slope_range, tanh.value_range)
    for kind in (steep, dataclasses.replace(from_named("tanh"), function=steep.function)):
        with pytest.raises(ValueError, match="does not keep to"):
            je.certify(neuron(0.5, activation=kind))


def test_fresh_activations_compile_nothing_new(caplog):
    def work(gain):
        je.contraction(neuron(0.5, activation=from_named("tanh", gain=gain)), signed=False)
        je.characteristic_roots(delayed([[1.0]], 1.0, activation=lambda x: jnp.tanh(gain * x)), [0])

    work(0.3)
    with jax.log_compiles():
        work(0.4)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0.0)
        assert "Compiling" in caplog.text


@pytest.mark.parametrize("size", [1e-300, 1e300, 1.7e308])
@pytest.mark.parametrize("activation", ["tanh", "relu", "identity"])
@pytest.mark.filterwarnings("ignore::jaxelman.NumericalWarning")
def test_extreme_numbers_give_a_true_answer_or_none(size, activation):
    W = np.array([[0, 1], [1, 0]]) * size
    proof = je.certify(je.Elman.from_weights(W, np.ones((2, 1)), activation=activation))
    assert proof.unique == (size < 1) and str(proof)
    network = je.OHFElman.from_weights(W, W, W, W, 0.5, 0.5, activation=activation)
    assert je.certify(network, period=3).unique == (size < 1)
    orbit = je.certify_orbit(network, [[0.0, 0.0]], np.zeros((1, 4)))
    assert orbit.attracting == (size < 1) and str(orbit)

    mam = je.MAM.from_weights(W, 1.0, (1, 1), activation=activation)
    proof, found = je.certify(mam), je.equilibria(mam, max_boxes=500)
    assert proof.unique == (size < 1) and proof.equilibria <= 3 and str(proof) and str(found)
    assert not found.complete or len(found) == (3 if size > 1 and activation == "tanh" else 1)
    assert je.certify_box(mam, around=[0, 0]).stable <= (size < 1)
    assert je.characteristic_roots(mam, [0, 0], 2).stable <= (size < 1)
