"""The list of families. A new family is one package and one entry here."""

from jaxstruct._bandits.family import BANDITS
from jaxstruct._colme.family import COLME
from jaxstruct._mdp.family import MDPS
from jaxstruct._teams.family import TEAMS

FAMILIES = [MDPS, COLME, BANDITS, TEAMS]
