import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxelman as je
from jaxelman import Layer, LayeredNetwork, Link

KEY = jax.random.key(0)
INPUTS = np.random.default_rng(0).normal(size=(12, 2))
FUNCTIONS = {"tanh": np.tanh, "identity": lambda z: z, "sigmoid": lambda z: 1 / (1 + np.exp(-z))}


def weighted(layers, edges, rng):
    sizes = {"input": 2} | {name: layer.size for name, layer in layers.items()}
    return [Link(s, t, d, 0.4 * rng.normal(size=(sizes[t], sizes[s]))) for s, t, d in edges]


def by_recursion(layers, links, output, inputs):
    """The definition, with no firing order and no state."""
    known = {}

    def value(name, k):
        if name == "input":
            return inputs[k]
        if (name, k) not in known:
            total = np.zeros(layers[name].size) + (layers[name].bias or 0)
            for link in (link for link in links if link.target == name and link.delay <= k):
                read = context if link.delay else value
                total += link.weight @ read(link.source, k - link.delay)
            known[name, k] = FUNCTIONS[layers[name].activation](total)
        return known[name, k]

    def context(name, k):
        alpha = 0 if name == "input" else layers[name].alpha or 0
        return sum(alpha**age * value(name, k - age) for age in range(k + 1))

    return np.array([value(output, k) for k in range(len(inputs))])


# A front with a context, two cores with a layer between them, a bypass, and a back.
LAYERS = {
    "out": Layer(2, "identity", bias=0.1),
    "left": Layer(2, alpha=0.5),
    "right": Layer(1, "sigmoid"),
    "a": Layer(3, alpha=0.3, bias=-0.2),
    "b": Layer(2),
    "middle": Layer(1),
    "linear": Layer(2, "identity", alpha=0.2),
}
EDGES = [
    ("input", "left", 0),
    ("input", "right", 2),
    ("left", "a", 1),
    ("right", "a", 0),
    ("a", "b", 0),
    ("a", "a", 2),
    ("b", "a", 3),
    ("b", "middle", 0),
    ("middle", "linear", 0),
    ("linear", "linear", 1),
    ("linear", "linear", 2),
    ("linear", "out", 0),
    ("a", "out", 1),
    ("input", "out", 0),
]
LINKS = weighted(LAYERS, EDGES, np.random.default_rng(1))


@pytest.fixture(scope="module")
def network():
    return LayeredNetwork(2, LAYERS, LINKS, "out")


def stepwise(network, inputs, state, **options):
    state, outputs = jax.lax.scan(lambda s, u: network.step(s, u, **options), state, inputs)
    return outputs, state


def test_order_stages_and_split_are_derived_and_shown(network):
    assert network.stages == (("left", "right"), ("a",), ("b",), ("middle",), ("linear",), ("out",))
    assert network.firing_order == ("left", "right", "a", "b", "middle", "linear", "out")
    assert network.split == (("left", "right"), (("a", "b"), ("linear",)), ("middle",), ("out",))
    assert "[left, right], [a], [b]" in str(network) and "[a, b], [linear]" in str(network)


def test_unroll_and_both_firing_orders_follow_the_definition(network):
    outputs, state = network(INPUTS)
    assert_allclose(outputs, by_recursion(LAYERS, LINKS, "out", INPUTS), atol=1e-13)
    for in_stages in False, True:
        stepped, end = stepwise(network, INPUTS, network.rest_state, in_stages=in_stages)
        assert_allclose(stepped, outputs, atol=1e-13)
        assert_allclose(end, state, atol=1e-13)
    assert_allclose(state[network.state_layout["input", 2]], INPUTS[-2])


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_follow_the_definition(seed):
    rng = np.random.default_rng(seed)
    names = list(rng.permutation(list("abcde")).tolist())
    layers = {
        name: Layer(int(rng.integers(1, 3)), alpha=[None, 0.4][rng.integers(2)], bias=rng.normal())
        for name in names
    }
    sources = ["input", *names]
    edges = {("input", names[-1], 1)}
    for source, target, delay in rng.integers([0, 1, 0], [6, 6, 4], size=(9, 3)).tolist():
        edges.add((sources[source], sources[target], delay or int(source >= target)))
    links = weighted(layers, sorted(edges), rng)
    outputs, _ = LayeredNetwork(2, layers, links, names[-1])(INPUTS)
    assert_allclose(outputs, by_recursion(layers, links, names[-1], INPUTS), atol=1e-13)


def test_runs_shorter_than_the_delays_can_be_continued(network):
    state, pieces = None, []
    for piece in INPUTS.reshape(6, 2, 2):
        outputs, state = network(piece, state)
        pieces.append(outputs)
    assert_allclose(np.concatenate(pieces), network(INPUTS)[0], atol=1e-13)


def test_gradient_of_the_unroll_matches_that_of_the_steps(network):
    state = np.linspace(-1, 1, len(network.rest_state))

    def gradient(run):
        def loss(*arguments):
            outputs, end = run(*arguments)
            return jnp.sum(outputs**2) + jnp.sum(end**3)

        return ravel_pytree(jax.jit(jax.grad(loss, (0, 1, 2)))(network, INPUTS, state))[0]

    assert_allclose(gradient(LayeredNetwork.__call__), gradient(stepwise), atol=1e-11)


def test_wide_layers_and_their_gradient_follow_the_definition():
    layers = {"front": Layer(9), "core": Layer(17)}
    edges = [("input", "front", 0), ("front", "core", 0), ("core", "core", 1)]
    *links, loop = weighted(layers, edges, np.random.default_rng(2))

    def scaled(gain):
        return [*links, Link("core", "core", 1, gain * loop.weight)]

    def total(gain):
        return LayeredNetwork(2, layers, scaled(gain), "core")(INPUTS)[0].sum()

    value, slope = jax.jit(jax.value_and_grad(total))(0.5)
    up, down = (by_recursion(layers, scaled(0.5 + h), "core", INPUTS).sum() for h in (1e-6, -1e-6))
    assert_allclose([value, slope], [(up + down) / 2, (up - down) / 2e-6], rtol=1e-6)


def test_second_derivatives_of_the_unroll_match_those_of_the_steps():
    vector, rebuild = ravel_pytree(LayeredNetwork.jordan(2, 2, 1, alpha=0.3, key=KEY))

    def hessian(run):
        return jax.jit(jax.hessian(lambda v: run(rebuild(v), INPUTS, np.ones(1))[0].sum()))(vector)

    assert_allclose(hessian(LayeredNetwork.__call__), hessian(stepwise), atol=1e-11)


def test_any_weight_may_have_batch_axes():
    gains = np.linspace(0, 1, 70)
    links = [Link("input", "left", 0, gains[:, None, None] * LINKS[0].weight), *LINKS[1:]]
    outputs, _ = LayeredNetwork(2, LAYERS, links, "out")(INPUTS)
    links[0] = Link("input", "left", 0, gains[30] * LINKS[0].weight)
    assert_allclose(outputs[30], by_recursion(LAYERS, links, "out", INPUTS), atol=1e-13)


def test_linear_loop_is_the_companion_matrix_of_the_linear_core(network):
    first, second = (network.weights["linear", "linear", delay] for delay in (1, 2))
    expected = np.block([[first + 0.2 * np.eye(2), second], [np.eye(2), np.zeros((2, 2))]])
    loop = jax.jit(lambda network: network.linear_loop)
    assert_allclose(loop(network), expected)


def test_the_listing_order_changes_nothing():
    links = [Link(*edge) for edge in EDGES]
    forwards = LayeredNetwork(2, LAYERS, links, "out", key=KEY)
    backwards = LayeredNetwork(2, dict(reversed(LAYERS.items())), links[::-1], "out", key=KEY)
    assert eqx.tree_equal(forwards, backwards)
    assert not forwards.biases["b"].any()


def test_elman_and_ohf_written_as_graphs_equal_their_classes():
    ohf = je.OHFElman(2, 3, 2, alpha=0.4, gamma=0.3, key=KEY)
    elman = je.Elman.from_weights(ohf.A, ohf.B, ohf.C, alpha=0.4)
    layers = {"y": Layer(2, "identity", alpha=0.3), "h": Layer(3, alpha=0.4)}
    links = [Link("h", "y", 0, ohf.C), Link("h", "h", 1, ohf.A), Link("input", "h", 0, ohf.B)]
    bare = je.Elman.from_weights(ohf.A, ohf.B)
    for own, graph in [
        (elman, LayeredNetwork(2, layers, links, "y")),
        (ohf, LayeredNetwork(2, layers, [*links, Link("y", "y", 1, ohf.D)], "y")),
        (ohf, ohf.as_layered()),
        (bare, bare.as_layered()),
    ]:
        for found, expected in zip(
            graph(INPUTS), stepwise(own, INPUTS, own.rest_state), strict=True
        ):
            assert_allclose(found, expected, atol=1e-13)


def test_a_stack_with_feedback_has_a_front_a_core_and_a_back():
    stack = LayeredNetwork.stack(2, [3, 3, 3, 2], feedback=(3, 2), alpha=0.5, key=KEY)
    assert stack.split == (("layer1",), (("layer2", "layer3"),), (), ("layer4",))
    assert ("layer3", "layer2", 1) in stack.weights and stack.alphas == {"layer3": 0.5}


def test_a_plain_stack_has_no_memory():
    stack = LayeredNetwork.stack(2, [3, 2], key=KEY)
    first, second = (link.weight for link in stack.links)
    outputs, state = stack(INPUTS)
    assert_allclose(outputs, np.tanh(INPUTS @ first.T) @ second.T, atol=1e-14)
    assert np.array_equal(state, INPUTS[-1]) and stack.linear_loop is None


def test_a_jordan_network_feeds_its_output_back():
    jordan = LayeredNetwork.jordan(2, 3, 2, alpha=0.5, key=KEY)
    B, C, F = (
        np.asarray(jordan.weights[edge])
        for edge in [("input", "hidden", 0), ("hidden", "output", 0), ("output", "hidden", 1)]
    )
    context = np.zeros(2)
    for u, y in zip(INPUTS, np.asarray(jordan(INPUTS)[0]), strict=True):
        assert_allclose(y, C @ np.tanh(B @ u + F @ context), atol=1e-14)
        context = 0.5 * context + y


@pytest.mark.parametrize(
    "links, output, message",
    [
        ([Link("y", "h")], "y", "loop (h -> y -> h|y -> h -> y) has no delay"),
        ([Link("h", "h")], "y", "loop h -> h has no delay"),
        ([Link("g", "y")], "y", "unknown layer 'g'"),
        ([], "z", "unknown layer 'z'"),
        ([Link("h", "h", 1, np.eye(2))], "y", r"h -> h \(delay 1\) has shape \(2, 2\).*3, 3"),
        ([Link("island", "island", 1)], "island", "no path .* to the output 'island'"),
        ([Link("h", "y")], "y", "h -> y is listed twice"),
        ([Link("y", "input", 1)], "y", "ends at the input"),
        ([Link("h", "h", -1)], "y", "delay of link h -> h is -1"),
        ([Link("h", "h", 10**9)], "y", "at most 1000000"),
        ([("h", "h", 1)], "y", r"Link\(source, target\) was expected"),
    ],
)
def test_bad_graphs_are_refused(links, output, message):
    layers = {"h": Layer(3), "y": Layer(2), "island": Layer(2)}
    with pytest.raises((ValueError, TypeError), match=message):
        LayeredNetwork(2, layers, [Link("input", "h"), Link("h", "y"), *links], output, key=KEY)


def test_bad_constructions_are_refused():
    with pytest.raises(TypeError, match="whole number"):
        LayeredNetwork(2, {"h": Layer(3)}, [Link("input", "h", 1.5)], "h", key=KEY)
    with pytest.raises(ValueError, match="input -> h has no weight, so a key"):
        LayeredNetwork(2, {"h": Layer(3)}, [Link("input", "h")], "h")
    with pytest.raises(ValueError, match="alpha of layer 'h' is 1.0"):
        LayeredNetwork(2, {"h": Layer(3, alpha=1)}, [Link("input", "h")], "h", key=KEY)
    with pytest.raises(ValueError, match=r"feedback is \(1, 2\)"):
        LayeredNetwork.stack(2, [3, 2], feedback=(1, 2), key=KEY)
