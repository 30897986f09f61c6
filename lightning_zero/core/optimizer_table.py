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
    ("bitsandbytes", "Optimizer8bit"): "global",  # looks up settings by the position and identity of a parameter
    ("dadaptation", "DAdaptAdaGrad"): "global",
    ("dadaptation", "DAdaptAdam"): "global",
    ("dadaptation", "DAdaptAdan"): "global",
    ("dadaptation", "DAdaptLion"): "global",
    ("dadaptation", "DAdaptSGD"): "global",
    ("deepspeed", "DeepSpeedCPUAdam"): "global",  # other methods step and roll back its state
    ("deepspeed", "FusedAdam"): "global",  # only the last parameter of a group counts the steps
    ("deepspeed", "FusedLamb"): "global",  # `step` takes lists that follow the parameters' order
    ("lightning_zero", "QAdamOptimizer"): "elementwise",
    ("lion_pytorch", "Lion"): "global",  # of three such classes, one takes a mean and one fails on an empty group
    ("prodigyopt", "Prodigy"): "global",
    ("pytorch_optimizer", "AdaBelief"): "tensorwise",  # this package's `adanorm` and `cautious` see whole tensors
    ("pytorch_optimizer", "Adan"): "global",  # clips by the global norm
    ("pytorch_optimizer", "AdEMAMix"): "tensorwise",
    ("pytorch_optimizer", "Lamb"): "global",  # clips by the global norm
    ("pytorch_optimizer", "Lion"): "tensorwise",
    ("pytorch_optimizer", "Lookahead"): "global",
    ("pytorch_optimizer", "Prodigy"): "global",
    ("pytorch_optimizer", "SAM"): "global",
    ("pytorch_optimizer", "StableAdamW"): "global",  # restores its own state dtypes on load
    ("schedulefree", "AdamWScheduleFree"): "global",  # this package's `train` and `eval` rewrite the parameters
    ("schedulefree", "RAdamScheduleFree"): "global",
    ("schedulefree", "SGDScheduleFree"): "global",
    ("timm", "Adafactor"): "global",  # writes the last parameter's learning rate into the group
    ("timm", "AdamP"): "tensorwise",
    ("timm", "Lamb"): "global",  # clips by the global norm
    ("timm", "Lars"): "tensorwise",
    ("timm", "Lion"): "tensorwise",  # this package's `caution` takes a mean
    ("timm", "Lookahead"): "global",
    ("timm", "RMSpropTF"): "tensorwise",
    ("timm", "SGDP"): "tensorwise",
    ("torch_optimizer", "AdaBelief"): "elementwise",
    ("torch_optimizer", "AdaBound"): "elementwise",
    ("torch_optimizer", "Adafactor"): "tensorwise",
    ("torch_optimizer", "AdamP"): "tensorwise",
    ("torch_optimizer", "DiffGrad"): "elementwise",
    ("torch_optimizer", "Lamb"): "tensorwise",
    ("torch_optimizer", "LARS"): "tensorwise",
    ("torch_optimizer", "Lookahead"): "global",
    ("torch_optimizer", "NovoGrad"): "tensorwise",
    ("torch_optimizer", "QHAdam"): "elementwise",
    ("torch_optimizer", "Yogi"): "elementwise",
    ("torchao", "_AdamBase"): "global",  # stochastic rounding draws random numbers
    ("transformers", "Adafactor"): "tensorwise",
}
