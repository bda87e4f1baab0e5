"""Do the published conditions for Elman networks and for delayed MAMs hold?"""
