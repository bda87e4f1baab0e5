"""The limits that the correctors of orbits and of equilibria share."""

# A step of the path follower that needs more iterations is too long. A first point may take more.
MOST_ITERATIONS, MOST_PATIENT_ITERATIONS = 7, 60
# Newton's method converges if each correction is at most this share of the one before.
CONTRACTION = 0.6
# The terms of the equations are rounded by up to this many epsilons.
NOISE = 8
# An exponent this near zero counts as stable. Float64 can spare that much for ill-conditioned
# ones, and still place events to 1e-8.
LEAST_NEUTRAL = 4e-12
