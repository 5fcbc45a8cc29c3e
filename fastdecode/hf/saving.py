"""`save_pretrained` and `from_pretrained` for models with packed weights. stored_weights.py describes the files."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from fastdecode.hf import adapter_saving, restoring
from fastdecode.hf.runtime import inner_model
from fastdecode.hf.stored_weights import METHOD, FastdecodeConfig, split
from fastdecode.parallel.modules import GROUP
from fastdecode.quantization.tensor import PackedTensor


def _packed_weights(model: Any) -> dict[str, PackedTensor]:
    """By name, without those that loading ties to another."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    tied = model.get_expanded_tied_weights_keys(all_submodels=True)
    return {
        name: weight
        for name, weight in weights.items()
        if isinstance(weight, PackedTensor) and weights.get(tied.get(name)) is not weight
    }


class FastdecodeQuantizer(HfQuantizer):
    """Pickles of quantised models name this class: keep its name and its module.

    It doesn't set `is_quantized` or `config._is_quantized`. Packed weights pass for floats, and these flags would make
    transformers refuse `.half()` and change Mamba's arithmetic.
    """

    requires_calibration = True  # so that transformers refuses our config for a plain checkpoint
    quantization_config: Any

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    def describe(self, model: Any) -> dict[str, PackedTensor]:
        """List the packed weights in the model's config, and return them."""
        weights = _packed_weights(model)
        model.config.quantization_config = self.quantization_config = FastdecodeConfig.listing(weights)
        model._weight_conversions = []  # or saving would cut up the stacks of experts
        return weights

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state = {name: each for name, each in model.state_dict().items() if not isinstance(each, PackedTensor)}
        if getattr(model, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            return state, {}
        seen = set()
        for name, weight in self.describe(model).items():
            for key, part in split(name, weight).items():
                state[key] = part.clone() if part.data_ptr() in seen else part  # safetensors refuses shared memory
                seen.add(part.data_ptr())
        return state, {}

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(restoring.NO_OFFLOADING)

    def update_weight_conversions(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def preprocess_model(self, model: Any, dtype: Any = None, **kwargs: Any) -> None:
        self._outlines = restoring.make_room(model, self.quantization_config, files=kwargs.get("checkpoint_files"))

    def postprocess_model(self, model: Any, **kwargs: Any) -> Any:
        restoring.assemble(model, self._outlines)
        del self._outlines
        self.describe(model)
        adapter_saving.install(model)
        return model

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        packed = (each for each in model.parameters() if isinstance(each, PackedTensor))
        restoring.replace(model, {id(each): nn.Parameter(each.values().to(dtype)) for each in packed})
        vars(model).pop("_weight_conversions", None)
        return model


def _own_config(model: Any) -> None:
    """Give the model a copy of its config, which other models may share."""
    copies: dict[int, Any] = {}
    original = model.config  # kept alive, so that no other object takes its id
    copy.deepcopy(original, copies)
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                vars(module)[name] = copies.get(id(value), value)


def mark_quantised(model: Any) -> None:
    """Make `save_pretrained` write the packed weights of `model`, in files that `from_pretrained` reads."""
    model = inner_model(model)
    _own_config(model)
    if GROUP not in vars(model):
        vars(model).pop("save_pretrained", None)  # the refusal in a model from an old pickle
    model.hf_quantizer = FastdecodeQuantizer(FastdecodeConfig.listing({}))
    model.hf_quantizer.describe(model)
    adapter_saving.install(model)


# transformers' `register_` functions would raise if this module is loaded twice.
AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = FastdecodeConfig
AUTO_QUANTIZER_MAPPING[METHOD] = FastdecodeQuantizer
