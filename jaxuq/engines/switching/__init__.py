"""Jumps inside a field: find them in its jaxpr, hold them during a step, and step to each.

A *switch* is one entry of a comparison, a rounding, a table look-up or a kink whose argument moves
with t or y. Its *outcome* is held during a step, which makes the field smooth there. Its *margin*
is positive while the held outcome is right, and passes through zero where the outcome changes.

`flatten` lists a jaxpr's operations, `dependence` says how each follows t and y, `kinds` describes
each kind of switch, and `survey` runs the list with outcomes held. `crossings` cuts a step to where
a margin is zero, and `transition` then changes the `mode`.
"""
