"""From an SBML file to an `ODEModel`. docs/architecture.md lists the steps."""
