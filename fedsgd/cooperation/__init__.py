"""Who exchanges what: nobody, a server, a token or neighbours."""

from fedsgd.cooperation.base import Alone, Centralized, Cooperation, Learner, Usage
from fedsgd.cooperation.federated import SCAFFOLD, Federated
from fedsgd.cooperation.fusion import LeastSquaresFusion
from fedsgd.cooperation.gossip import Gossip
from fedsgd.cooperation.multitask import MultitaskDiffusion
from fedsgd.cooperation.network import NetworkMethod
from fedsgd.cooperation.penalty import DGD, Diffusion, PushSum
from fedsgd.cooperation.primal_dual import EXTRA, ExactDiffusion
from fedsgd.cooperation.slow_walks import MCSAG, MLMCWalk
from fedsgd.cooperation.token import TokenWalk
from fedsgd.cooperation.tracking import NEXT, AugDGM, DIGing

__all__ = [
    "DGD",
    "EXTRA",
    "MCSAG",
    "NEXT",
    "SCAFFOLD",
    "Alone",
    "AugDGM",
    "Centralized",
    "Cooperation",
    "DIGing",
    "Diffusion",
    "ExactDiffusion",
    "Federated",
    "Gossip",
    "Learner",
    "LeastSquaresFusion",
    "MLMCWalk",
    "MultitaskDiffusion",
    "NetworkMethod",
    "PushSum",
    "TokenWalk",
    "Usage",
]
