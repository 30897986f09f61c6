"""Tensor parallelism, on plain local tensors.

Note [Regions]: *peers* are the ranks that share a batch. An activation is *whole*, the same on all of them, or *split*
along its last dimension. A colwise layer splits it and a rowwise one makes it whole again. What lies between the two is
a *region*, and the innermost module that contains both is its *block*.
"""
