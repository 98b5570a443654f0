"""C versions of the models' costliest operators. The plain torch ones are the reference, and what an export gets."""
