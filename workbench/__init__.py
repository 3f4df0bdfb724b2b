from . import ops, profile
from .decoder import Decoder
from .errors import *
from .placement import Placement
from .sources import load
from .model import Tensor
