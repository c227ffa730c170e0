"""How a model is computed: step rules, one retry policy, Diffrax and the fused kernel.

A model hands over its functions as a `Task`. This package imports nothing from `models`.
"""
