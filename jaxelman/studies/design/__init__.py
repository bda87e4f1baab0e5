"""Which periodic input gives a wanted response?"""
