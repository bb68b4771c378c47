"""Joins the five parts into a training: the LightningModule, its metrics, and its output."""

from fedsgd.training.metrics import MSD, Accuracy, CurveMetric, ExcessRisk, MeanLoss, MeanRisk

__all__ = ["MSD", "Accuracy", "CurveMetric", "ExcessRisk", "MeanLoss", "MeanRisk"]
