"""Do the conditions of the Elman paper and of the MAM paper hold?"""
