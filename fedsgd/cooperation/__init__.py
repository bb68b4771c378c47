"""Who exchanges what: nobody, a server, a token or neighbours."""

from fedsgd.cooperation.base import Alone, Centralized, Cooperation, Learner, Usage
from fedsgd.cooperation.federated import FedAvg, Federated
from fedsgd.cooperation.fusion import LeastSquaresFusion
from fedsgd.cooperation.gossip import Gossip
from fedsgd.cooperation.local_rules import SCAFFOLD, FedNova, FedProx, FedSGD
from fedsgd.cooperation.meta import DiffusionMAML, PerFedAvg
from fedsgd.cooperation.multitask import MultitaskDiffusion
from fedsgd.cooperation.network import NetworkMethod
from fedsgd.cooperation.penalty import DGD, Diffusion, PushSum
from fedsgd.cooperation.primal_dual import EXTRA, ExactDiffusion
from fedsgd.cooperation.server_rules import FedAdagrad, FedAdam, FedAvgM, FedYogi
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
    "DiffusionMAML",
    "ExactDiffusion",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedNova",
    "FedProx",
    "FedSGD",
    "FedYogi",
    "Federated",
    "Gossip",
    "Learner",
    "LeastSquaresFusion",
    "MLMCWalk",
    "MultitaskDiffusion",
    "NetworkMethod",
    "PerFedAvg",
    "PushSum",
    "TokenWalk",
    "Usage",
]
