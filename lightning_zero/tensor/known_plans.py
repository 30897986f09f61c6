"""Plans for the Hugging Face models that have none of their own. A tied head follows its embedding."""

from __future__ import annotations

from torch import nn

_BERT = {
    "embeddings.word_embeddings": "embedding_rowwise",
    "encoder.layer.*.*attention.self.query": "colwise",
    "encoder.layer.*.*attention.self.key": "colwise",
    "encoder.layer.*.*attention.self.value": "colwise",
    "encoder.layer.*.*attention.output.dense": "rowwise",
    "encoder.layer.*.intermediate.dense": "colwise",
    "encoder.layer.*.output.dense": "rowwise",
}
_GPT2 = {
    "wte": "embedding_rowwise",
    "h.*.attn.c_attn": "packed_colwise:3",
    "h.*.attn.c_proj": "rowwise",
    "h.*.crossattention.q_attn": "colwise",
    "h.*.crossattention.c_attn": "packed_colwise:2",
    "h.*.crossattention.c_proj": "rowwise",
    "h.*.mlp.c_fc": "colwise",
    "h.*.mlp.c_proj": "rowwise",
}
_VIT = {
    "layers.*.attention.[qkv]_proj": "colwise",
    "layers.*.attention.o_proj": "rowwise",
    "layers.*.mlp.fc1": "colwise",
    "layers.*.mlp.fc2": "rowwise",
}
_BY_CLASS = {"BertModel": _BERT, "RobertaModel": _BERT, "XLMRobertaModel": _BERT, "GPT2Model": _GPT2, "ViTModel": _VIT}


def hugging_face_classes(module: nn.Module) -> list[str]:
    return [cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("transformers.")]


def known_plan(module: nn.Module) -> dict[str, str] | None:
    return next((_BY_CLASS[name] for name in hugging_face_classes(module) if name in _BY_CLASS), None)
