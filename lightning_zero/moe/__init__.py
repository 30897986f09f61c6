"""A mixture-of-experts layer, and the functions that balance its load. `parallel/expert` spreads it over the ranks.

Terms:
    router: The gate that chooses each token's `top_k` experts.
    load: How many tokens chose each expert.
    capacity: The most tokens that an expert takes. The rest are dropped, as in GShard and Switch.
    permutation: The sorting of tokens into rows by expert, as in Megatron's token dispatcher.
"""

from lightning_zero.moe.layer import MoE, collect_losses, routing_metrics, update_biases

__all__ = ["MoE", "collect_losses", "routing_metrics", "update_biases"]
