"""Do disturbances of an orbit or of a run grow? Floquet and Lyapunov exponents."""
