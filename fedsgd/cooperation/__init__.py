"""Who exchanges what: nobody, a server, a token or neighbours."""

from fedsgd.cooperation.base import Alone, Centralized, Cooperation, Learner, Usage
from fedsgd.cooperation.federated import SCAFFOLD, Federated
from fedsgd.cooperation.fusion import LeastSquaresFusion
from fedsgd.cooperation.network import DIGing, NetworkMethod
from fedsgd.cooperation.slow_walks import MCSAG, MLMCWalk
from fedsgd.cooperation.token import TokenWalk

__all__ = [
    "MCSAG",
    "SCAFFOLD",
    "Alone",
    "Centralized",
    "Cooperation",
    "DIGing",
    "Federated",
    "Learner",
    "LeastSquaresFusion",
    "MLMCWalk",
    "NetworkMethod",
    "TokenWalk",
    "Usage",
]
