"""From an SBML file to an `ODEModel`.

document.py ─▶ contents.py ─▶ equations.py ─▶ plans.py ─▶ functions.py ─▶ reader.py
checked XML    its formulas    the ODE         array code   JAX functions   the public face
"""
