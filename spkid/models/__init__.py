"""Speaker models and embedding extractors, with one package for each family.

In each family the maths is in free functions on arrays, and a `Method` class connects it to the config.
Shapes use C for a mixture's components, D for the feature dimension and T for frames.
"""
