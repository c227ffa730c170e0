"""Maps from inputs to readouts."""

from jaxuq.models.events import Bolus, Infusion, Switch
from jaxuq.models.ode import ODEModel
from jaxuq.models.reactions import ReactionNetwork
from jaxuq.models.rodas5p import Rodas5P

__all__ = ["Bolus", "Infusion", "ODEModel", "ReactionNetwork", "Rodas5P", "Switch"]
