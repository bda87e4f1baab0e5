"""How many equilibria has a delayed network, and which attract for all delays?"""
