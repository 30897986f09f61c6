"""Mixtures of experts: a layer of our own, and what spreads any model's experts over the ranks."""

from lightning_zero.moe.layer import MoE, collect_losses, routing_metrics, update_biases

__all__ = ["MoE", "collect_losses", "routing_metrics", "update_biases"]
