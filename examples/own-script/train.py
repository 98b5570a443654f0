"""Fits a noisy sine with a small network, in NumPy. It knows nothing of nightloop."""

import argparse

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--optimizer", choices=["sgd", "momentum"], default="sgd")
parser.add_argument("--beta", type=float, default=0.0)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

rng = np.random.default_rng(options.seed)
weights = [rng.normal(size=options.width), rng.normal(size=options.width), np.zeros(options.width)]
velocities = [np.zeros(options.width) for _ in weights]
held_out = np.linspace(-3, 3, 200)


def hidden(x):
    return np.tanh(x[:, None] * weights[0] + weights[1])


for step in range(1, 2001):
    x = rng.uniform(-3, 3, 32)
    h = hidden(x)
    error = (h @ weights[2] - np.sin(2 * x) - rng.normal(0, 0.1, len(x))) / len(x)
    back = error[:, None] * weights[2] * (1 - h**2)
    for weight, velocity, gradient in zip(weights, velocities, [x @ back, back.sum(0), error @ h], strict=True):
        velocity[:] = options.beta * velocity + gradient
        weight -= options.lr * velocity
    if step % 200 == 0:
        print(f"step {step}  val_loss: {np.mean((hidden(held_out) @ weights[2] - np.sin(2 * held_out)) ** 2):.5f}")
