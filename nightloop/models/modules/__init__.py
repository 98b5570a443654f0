"""The torch side of every mechanism. These files import only torch and each other, and `tuned`, which an export drops.

A mechanism is called as `y, state = module(x, state, context)`, with x and y of shape [B, T, d]. `state` is
None at the start of a sequence, and is all that the next call needs to carry on. It is never changed in place.
"""
