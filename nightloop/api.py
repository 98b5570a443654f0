"""For notebooks and scripts. What is named here keeps working from one release to the next."""

from nightloop.training.anesthesia import Anesthesia, anesthetize, phi_hat
from nightloop.training.checkpoint import Trained, load_model
from nightloop.training.generation import Generation, Sampling

__all__ = ["Anesthesia", "Generation", "Sampling", "Trained", "anesthetize", "load_model", "phi_hat"]
