"""The learning curve of a network method, from the mean and the covariance of all agents' weights.

Nothing is expanded in lr, so the bias of unlike agents and the disagreement on a slow graph are part of it.
"""
