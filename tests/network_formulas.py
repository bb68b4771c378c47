"""The network methods as their papers write them, in NumPy. Each yields w after every step.

`w` has a row for each agent, `grad` gives all agents' gradients, and `mixing(i)` is the matrix of step i.
"""

from itertools import count

import numpy as np


def dgd(w, mixing, grad, lr):
    for i in count():
        yield (w := mixing(i) @ w - lr * grad(w))


def cta(w, mixing, grad, lr):
    for i in count():
        yield (w := mixing(i) @ w - lr * grad(mixing(i) @ w))


def atc(w, mixing, grad, lr):
    for i in count():
        yield (w := mixing(i) @ (w - lr * grad(w)))


def extra(w, mixing, grad, lr):
    both = np.eye(len(w)) + mixing(0)
    old, old_gradient = w, grad(w)
    w = mixing(0) @ w - lr * old_gradient
    while True:
        yield w
        gradient = grad(w)
        w, old, old_gradient = both @ w - both / 2 @ old - lr * (gradient - old_gradient), w, gradient


def exact_diffusion(w, mixing, grad, lr):
    old = w
    while True:
        psi = w - lr * grad(w)
        w, old = (np.eye(len(w)) + mixing(0)) / 2 @ (psi + w - old), psi
        yield w


def diging(w, mixing, grad, lr):
    z = old = grad(w)
    for i in count():
        yield (w := mixing(i) @ w - lr * z)
        new = grad(w)
        z, old = mixing(i) @ z + new - old, new


def next_(w, mixing, grad, lr):
    z = old = grad(w)
    for i in count():
        yield (w := mixing(i) @ (w - lr * z))
        new = grad(w)
        z, old = mixing(i) @ z + new - old, new


def aug_dgm(w, mixing, grad, lr):
    z = old = grad(w)
    for i in count():
        yield (w := mixing(i) @ (w - lr * z))
        new = grad(w)
        z, old = mixing(i) @ (z + new - old), new


def push_sum(x, mixing, grad, lr):
    u = np.ones((len(x), 1))
    for i in count():
        x, u = mixing(i) @ (x - lr * grad(x / u)), mixing(i) @ u
        yield x / u


def multitask(w, laplacian, grad, lr):
    """`laplacian(i)` is η·L."""
    for i in count():
        psi = w - lr * grad(w)
        yield (w := psi - lr * laplacian(i) @ psi)
