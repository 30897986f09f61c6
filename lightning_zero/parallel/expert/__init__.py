"""Expert parallelism: each rank of the mesh's expert axis holds some experts, as in Megatron and DeepSpeed-MoE.

`find.py` finds the experts, `dispatch.py` sends tokens to them, and `schedule.py` keeps the ranks in the same layer.

Terms:
    row: One token on its way to one of its experts.
    exchange: The all-to-all that dispatches rows to their experts, or the one that brings the results back.
    call: A rank's statement of which layer it is in, and how many rows it has for each expert.
    serve: Join another rank's exchange with no rows of one's own, so that it can use this rank's experts.
"""
