"""Reads what a config says about quantisation, to refuse early what cannot be loaded."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

SUPPORTED = (
    "warpdecode reads safetensors that are unquantised, or in FP8 (per block, channel or tensor), "
    "MXFP8, NVFP4 or MXFP4, as Qwen, compressed-tensors and ModelOpt write them"
)
_MODELOPT_FORMATS = {
    "FP8": "fp8-channel",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
    "FP8_PB_WO": "fp8",
    "MXFP8": "mxfp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "MXFP4": "mxfp4",
    "W4A16_MXFP4": "mxfp4",
    "W4A8_MXFP4_FP8": "mxfp4",
}
_SMALLEST_FIRST = ("mxfp4", "nvfp4", "fp8", "fp8-channel", "mxfp8")

# A format's name, for FP8 in blocks their shape, and whether activations take the weights' type.
Scheme = tuple[str, Any, bool]


@dataclass(frozen=True, slots=True)
class StoredQuantization:
    """The config's word on the format, for use before the tensors, which decide, are at hand."""

    format: str = "bf16"  # The smallest, where a config mixes several.
    fp8_blocks: tuple[tuple[int, int], ...] = ()
    modules: tuple[tuple[str, str], ...] = ()  # Patterns of modules' names, each with its format.
    quantized_inputs: frozenset[str] = frozenset()  # Formats that all modules declare them for.

    def format_of(self, tensor: str) -> str | None:
        """The format of a tensor whose module the config singles out."""
        found = (format for module, format in self.modules if fnmatchcase(tensor, f"{module}.*"))
        return next(found, None)


def parse_quantization(config: dict[str, Any]) -> StoredQuantization:
    """Take a `quantization_config`, or the `quantization` of an hf_quant_config.json."""
    try:
        schemes = _schemes(config) if config else []
        modules = _modelopt_modules(config) if schemes and config.get("quant_algo") else ()
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the quantisation settings are malformed ({error!r})") from None
    blocks = [block for name, block, _ in schemes if name == "fp8"]
    for block in blocks:
        match block:
            case [1 | 16 | 32 | 64 | 128, 32 | 64 | 128]:
                continue
        raise _unsupported(f"FP8 in blocks of {block}")
    smallest = min((name for name, *_ in schemes), key=_SMALLEST_FIRST.index, default="bf16")
    fp8_blocks = tuple((int(rows), int(columns)) for rows, columns in blocks)
    weight_only = {name for name, _, has_inputs in schemes if not has_inputs}
    declared = frozenset(name for name, *_ in schemes) - weight_only
    return StoredQuantization(smallest, fp8_blocks, modules, declared)


def _unsupported(layout: str) -> ValueError:
    return ValueError(f"the weights are quantised as {layout}, but {SUPPORTED}")


def _schemes(config: dict[str, Any]) -> list[Scheme]:
    implied = "modelopt" if "quant_algo" in config else "an unnamed method"
    method = config.get("quant_method", implied)
    has_inputs = config.get("activation_scheme") in ("dynamic", "static")
    if method == "fp8":
        block = config.get("weight_block_size")
        return [("fp8" if block else "fp8-channel", block, has_inputs)]
    if method == "mxfp8":
        return [("mxfp8", None, has_inputs)]
    if method == "modelopt":
        mixed = config.get("quant_algo") == "MIXED_PRECISION"
        modules = config["quantized_layers"].values() if mixed else [config]
        return [_modelopt(module["quant_algo"]) for module in modules if module.get("quant_algo")]
    if method == "compressed-tensors":
        for key in ("transform_config", "sparsity_config"):
            if config.get(key):
                raise _unsupported(f"compressed-tensors with a {key}")
        groups = (config.get("config_groups") or {}).values()
        return [_compressed_tensors(group) for group in groups if group.get("weights")]
    titles = {"awq": "AWQ", "gptq": "GPTQ", "mxfp4": "gpt-oss's MXFP4"}
    raise _unsupported(titles.get(method, method))


def _modelopt(algorithm: str) -> Scheme:
    if algorithm not in _MODELOPT_FORMATS:
        raise _unsupported(f"ModelOpt's {algorithm}")
    is_weight_only = algorithm.startswith("W4") or algorithm.endswith("_WO")
    return _MODELOPT_FORMATS[algorithm], [128, 128], not is_weight_only


def _modelopt_modules(config: dict[str, Any]) -> tuple[tuple[str, str], ...]:
    formats = dict.fromkeys(config.get("ignore") or config.get("exclude_modules") or (), "bf16")
    for name, module in (config.get("quantized_layers") or {}).items():
        formats[name] = _MODELOPT_FORMATS.get(module.get("quant_algo"), "bf16")
    return tuple((name.replace(".language_model", ""), format) for name, format in formats.items())


def _compressed_tensors(group: dict[str, Any]) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    bits, size = weights["num_bits"], weights.get("group_size")
    if weights["type"] != "float" or bits not in (4, 8):
        raise _unsupported(f"compressed-tensors {weights['type']}{bits}")
    if weights.get("symmetric") is False:
        raise _unsupported("asymmetric compressed-tensors")
    if weights.get("actorder") in (True, "group", "dynamic"):
        raise _unsupported("compressed-tensors with reordered groups")
    has_inputs = all(inputs.get(key) == weights[key] for key in ("type", "num_bits"))
    if bits == 4:
        return "mxfp4" if size == 32 else "nvfp4", None, has_inputs
    if size == 32 and "uint8" in str(weights.get("scale_dtype")):
        return "mxfp8", None, has_inputs
    if weights["strategy"] in ("block", "group"):
        return "fp8", weights.get("block_structure") or [1, size], has_inputs
    return "fp8-channel", None, has_inputs
