"""What can be known about a problem without training on it."""

from fedsgd.theory.bounds import Constants, GradientNoise, Plan
from fedsgd.theory.ergodic import ErgodicBound, absolute_error_risk
from fedsgd.theory.fusion import LocalFit, Traffic, fuse, fusion_traffic, local_fit
from fedsgd.theory.inference import TwoGaussians, linear_prediction, logistic_penalty, ridge_penalty
from fedsgd.theory.lms import LMS
from fedsgd.theory.multitask import multitask_optimum
from fedsgd.theory.optimum import Optimum, solve
from fedsgd.theory.scheme import NoTheory
from fedsgd.theory.small_step import SteadyState, long_run_covariance, small_step_steady_state
from fedsgd.theory.validation import CrossValidation, Generalisation, cross_validate, generalisation

__all__ = [
    "LMS",
    "Constants",
    "CrossValidation",
    "ErgodicBound",
    "Generalisation",
    "GradientNoise",
    "LocalFit",
    "NoTheory",
    "Optimum",
    "Plan",
    "SteadyState",
    "Traffic",
    "TwoGaussians",
    "absolute_error_risk",
    "cross_validate",
    "fuse",
    "fusion_traffic",
    "generalisation",
    "linear_prediction",
    "local_fit",
    "logistic_penalty",
    "long_run_covariance",
    "multitask_optimum",
    "ridge_penalty",
    "small_step_steady_state",
    "solve",
]
