"""Systems: chains of methods from audio to score, and the list of the built-in methods."""

from spkid.core.registry import register_built_in_methods
from spkid.systems.built_in import BUILT_IN_METHODS

register_built_in_methods(BUILT_IN_METHODS)
