"""Who exchanges what: nobody, a server, a token or neighbours."""

from fedsgd.cooperation.base import Alone, Centralized, Cooperation, Learner, Usage
from fedsgd.cooperation.federated import FedAvg, Federated
from fedsgd.cooperation.fusion import LeastSquaresFusion
from fedsgd.cooperation.local_rules import SCAFFOLD, FedNova, FedProx, FedSGD
from fedsgd.cooperation.meta import PerFedAvg
from fedsgd.cooperation.network import DIGing, NetworkMethod
from fedsgd.cooperation.server_rules import FedAdagrad, FedAdam, FedAvgM, FedYogi
from fedsgd.cooperation.slow_walks import MCSAG, MLMCWalk
from fedsgd.cooperation.token import TokenWalk

__all__ = [
    "MCSAG",
    "SCAFFOLD",
    "Alone",
    "Centralized",
    "Cooperation",
    "DIGing",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedNova",
    "FedProx",
    "FedSGD",
    "FedYogi",
    "Federated",
    "Learner",
    "LeastSquaresFusion",
    "MLMCWalk",
    "NetworkMethod",
    "PerFedAvg",
    "TokenWalk",
    "Usage",
]
