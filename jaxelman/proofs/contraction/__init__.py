"""Does a discrete network forget its start, under every input?"""
