import jax
import numpy as np
import pytest

import jaxelman as je
from jaxelman.studies.fit import readout

RNG = np.random.default_rng(0)
INPUTS = RNG.uniform(-1, 1, (2, 400, 1))
OUTPUTS = np.concatenate([100 + np.roll(INPUTS, 2, 1), INPUTS**2], -1)


def reservoirs(**options):
    return je.Reservoir(1, 20, bias=0.2, leak=0.5, key=jax.random.key(0), **options)


def least_squares(net, records, ridge, washout):
    """By an orthogonal factorisation, with the penalty as extra rows."""
    states = np.concatenate([np.asarray(net(u)[0], float)[washout:] for u, _ in records])
    targets = np.concatenate([y[washout:] for _, y in records])
    known = ~np.isnan(targets).any(1)
    rows = np.r_[np.c_[states, np.ones(len(states))][known], ridge**0.5 * np.eye(20, 21)]
    return np.linalg.lstsq(rows, np.r_[targets[known], np.zeros((20, 2))])[0].T


def assert_solves(fitted, wanted):
    found = np.c_[fitted.readout, fitted.readout_bias]
    np.testing.assert_allclose(found, wanted, atol=1e-4 * abs(wanted[:, :-1]).max())


def test_it_is_ridge_regression_even_in_float32(precision):
    net = reservoirs()
    fitted = je.fit_readout(net, INPUTS[0], OUTPUTS[0])
    assert_solves(fitted, least_squares(net, [(INPUTS[0], OUTPUTS[0])], 1e-6, 100))
    errors = (fitted(INPUTS[0])[0] - OUTPUTS[0])[100:]
    np.testing.assert_allclose(errors.mean(0), 0, atol=1e-3)  # as the bias is free


def test_records_with_gaps_are_pooled_piece_by_piece(monkeypatch):
    monkeypatch.setattr(readout, "_PIECE_ENTRIES", 0)
    monkeypatch.setattr(readout, "_FEWEST_ROWS", 64)
    gappy = np.where(RNG.random((400, 2)) < 0.1, np.nan, OUTPUTS[0])
    records = [(INPUTS[0], gappy), (INPUTS[1, :150], OUTPUTS[1, :150])]
    fitted = je.fit_readout(reservoirs(), *zip(*records, strict=True), ridge=0.1, washout=70)
    assert_solves(fitted, least_squares(reservoirs(), records, 0.1, 70))


def test_each_member_gets_a_readout_for_each_ridge():
    nets = reservoirs(spectral_radius=[0.3, 0.9])
    pooled = je.fit_readout(nets, INPUTS[:, None], OUTPUTS[:, None], ridge=[[0], [1]])
    assert pooled.batch_shape == (2, 2)
    assert_solves(
        pooled[1, 0], least_squares(nets[0], [*zip(INPUTS, OUTPUTS, strict=True)], 1, 100)
    )
    paired = je.fit_readout(nets, INPUTS, OUTPUTS)
    assert_solves(paired[1], least_squares(nets[1], [(INPUTS[1], OUTPUTS[1])], 1e-6, 100))
    listed = je.fit_readout(nets, list(INPUTS), list(OUTPUTS), ridge=1)
    np.testing.assert_allclose(listed.readout, pooled[1].readout)


def test_a_member_that_diverges_holds_nan(float32):
    nets = je.Reservoir.from_weights([[[0.5]], [[3.0]]], [[1.0]], activation="identity")
    with pytest.warns(je.NumericalWarning, match="1 of 2 failed"):
        fitted = je.fit_readout(nets, INPUTS[0], OUTPUTS[0])
    assert np.isnan(fitted.readout).all((1, 2)).tolist() == [False, True]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"washout": 400}, "no outputs are left"),
        ({"ridge": -1}, "ridge is -1"),
        ({"outputs": OUTPUTS[0, :9]}, "400 rows"),
        ({"outputs": OUTPUTS[0] * np.inf}, "or NaN if missing"),
        ({"inputs": INPUTS[0] * np.nan}, "must be finite"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        je.fit_readout(reservoirs(), **{"inputs": INPUTS[0], "outputs": OUTPUTS[0]} | changes)
