"""Does a true orbit lie near a computed one, and does it attract?"""
