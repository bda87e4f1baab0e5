"""Which weights, and which starting state, explain measured records?"""
