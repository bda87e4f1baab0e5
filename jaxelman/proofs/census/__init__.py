"""Which orbits of a period are there, and are those all?"""
