"""Times candidates on the GPU, and saves the choice, for any pack. See also `Pack.tune`."""

from cubin_loader.tuning.choices import Choices
from cubin_loader.tuning.timing import Timing, fastest, measure

__all__ = ["Choices", "Timing", "fastest", "measure"]
