"""From autograd to each rank's shard of the averaged gradients.

`hooks.py` sees each gradient, `reducer.py` decides when its bucket goes, and `buckets.py` reduce-scatters it. Then
`p.grad` is a `ShardedGrad` (`sharded_grad.py`). `plan.py` lays the buckets out, and again when the model changes.

Terms:
    reducer: The state of one backward pass, like DDP's `Reducer`.
    schedule: The rule for how early a bucket may be reduced.
    accumulating: The pass is a micro-batch under `no_sync`, which DDP would not reduce yet.
    late gradient: One that comes after its bucket was reduced. The bucket is then reduced a second time.
"""
