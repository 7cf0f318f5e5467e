"""The fields of a config.json: each is read as its type, known to be harmless, or refused."""

import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np

from jaxviz.text import closest

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
_REQUIRED: Any = object()

# These concern tokenizers, generation, other heads, first values or the choice of a kernel.
_HARMLESS = re.compile(
    r"_.*|.*_(token_id|version|penalty)|summary_.*|id2label|label2id|task_specific_params"
    r"|(torch_)?dtype|use_cache|initializer_range|pretraining_tp|max_position_embeddings|n_ctx"
    r"|(max|min)_length|num_(beams|beam_groups|return_sequences)|temperature|(top|typical)_[kp]"
    r"|do_sample|return_dict|output_(attentions|hidden_states|past)|tokenizer_class|is_decoder"
    r"|attn_implementation|use_flash_attn.*|reorder_and_upcast_attn|gradient_checkpointing"
    r"|router_aux_loss_coef|is_llama_config|transformers\.js_config"
)
_ABOUT_THE_MODEL = re.compile(
    "act|alibi|att(n|ention)|auto_map|bias|clip|config|dim|emb|encoder|expert|gate|head|hidden"
    "|layer|logit|lora|mlp|moe|multiplier|norm|position|qk|quant|rank|residual|rope|rotary|rout"
    "|scal|size|spars|window"
)
# Other fields change nothing when they are false, zero or empty.
_ASSUMED = {
    "scale_attn_weights": True,
    "is_causal": True,
    "truncate": True,
    "partial_rotary_factor": 1,
    "position_embedding_type": "rope",
}


class Fields:
    """Remembers what was read, so that nothing else goes unnoticed."""

    def __init__(self, given: Mapping[str, Any], prefix: str = "") -> None:
        self._given = {str(name): value for name, value in given.items()}
        self._prefix = prefix
        self._asked: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def get(self, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """A field that is null counts as absent."""
        self._asked.add(name)
        value = self._given.get(name)
        if value is None and default is _REQUIRED:
            near = closest(name, self._given.keys() - self._asked)
            hint = f" Is {near!r} meant for it?" if near else " Add it."
            raise ValueError(f"The config has no {self._prefix}{name}.{hint}")
        if value is None:
            return default
        try:
            plain = value.item() if isinstance(value, np.generic) else value
            return msgspec.convert(plain, kind, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(f"{self.quote(name)} is not valid. {error}.") from None

    def quote(self, name: str) -> str:
        return f"The config's {self._prefix}{name} = {reprlib.repr(self._given.get(name))}"

    def unknown(self, family: str) -> list[str]:
        """The fields that are set and were not read. Raise if one may change the model."""
        found = []
        for name, value in self._given.items():
            if name in self._asked or value is None or _HARMLESS.fullmatch(name):
                continue
            if value == _ASSUMED[name] if name in _ASSUMED else not value:
                continue
            if name in _ASSUMED or _ABOUT_THE_MODEL.search(name.lower()):
                near = closest(name, self._asked - self._given.keys())
                hint = f" Did you mean {near}?" if near else ""
                raise ValueError(
                    f"{self.quote(name)} is not implemented for {family}, and may change the "
                    f"model.{hint} To plan without it, pass the config as a dict that lacks it."
                )
            found.append(f"the unknown field {self._prefix}{name}")
        return found
