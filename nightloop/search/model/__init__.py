"""The statistical model behind `auto`: a Gaussian process on warped losses. It knows nothing of a search."""
