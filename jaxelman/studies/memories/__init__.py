"""How are patterns stored in a MAM, and recalled from cues?"""
