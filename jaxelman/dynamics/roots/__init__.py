"""What are the characteristic roots of a delayed network at an equilibrium?"""
