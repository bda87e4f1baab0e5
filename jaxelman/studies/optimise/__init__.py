"""The descent methods and output Jacobians that design and fitting share."""
