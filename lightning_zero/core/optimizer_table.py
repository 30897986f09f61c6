"""The kinds of known optimizers, by the top-level package and the name of the class that defines `step`."""

KNOWN_OPTIMIZERS: dict[tuple[str, str], str] = {
    ("torch", "ASGD"): "elementwise",
    ("torch", "Adadelta"): "elementwise",
    ("torch", "Adagrad"): "elementwise",
    ("torch", "Adam"): "elementwise",
    ("torch", "AdamW"): "elementwise",
    ("torch", "Adamax"): "elementwise",
    ("torch", "NAdam"): "elementwise",
    ("torch", "RAdam"): "elementwise",
    ("torch", "RMSprop"): "elementwise",
    ("torch", "Rprop"): "elementwise",
    ("torch", "SGD"): "elementwise",
    ("torch", "Adafactor"): "tensorwise",
    ("torch", "Muon"): "tensorwise",
    ("torch", "LBFGS"): "global",
    ("torch", "SparseAdam"): "global",
    ("torch", "PostLocalSGDOptimizer"): "global",
    ("torch", "ZeroRedundancyOptimizer"): "global",
}
