"""Turning SmolLM3's safetensors into a GGUF file, a few rows at a time."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Quantisation
from numpy.typing import NDArray

_ARCHITECTURE = gguf.MODEL_ARCH.SMOLLM3
# A multiple of the size of a head, so that no head is split between two batches.
_ROWS_PER_BATCH = 512


class _Tensor(NamedTuple):
    """A bfloat16 tensor at `offset` in `file`, under its GGUF name."""

    name: str
    file: Path
    offset: int
    shape: tuple[int, ...]

    @property
    def quantisation(self) -> Quantisation:
        """The format in which this tensor is written."""
        if len(self.shape) == 1:
            return Quantisation.F32
        # The embeddings double as the output layer, which suffers most from rounding.
        return Quantisation.Q8_0 if self.name == "token_embd.weight" else Quantisation.Q4_0

    @property
    def byte_shape(self) -> tuple[int, ...]:
        """The tensor's shape once quantised, with its last dimension in bytes."""
        return gguf.quant_shape_to_byte_shape(self.shape, self.quantisation)


def convert(source: Path, target: Path, progress: Callable[[int, int], None]) -> None:
    """Convert the checkpoint in `source`. `progress` gets the bytes written and the total."""
    config = json.loads((source / "config.json").read_bytes())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    tensors = list(_tensors(source, config["num_hidden_layers"]))
    done, total = 0, sum(math.prod(tensor.byte_shape) for tensor in tensors)
    progress(done, total)

    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[_ARCHITECTURE])
    _add_dimensions(writer, config, head_size)
    _add_tokenizer(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
    for tensor in tensors:
        shape = tensor.byte_shape
        writer.add_tensor_info(
            tensor.name, shape, np.dtype(np.uint8), math.prod(shape), tensor.quantisation
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        data = np.concatenate(list(_quantised(tensor, head_size)))
        writer.write_tensor_data(data)
        done += data.nbytes
        progress(done, total)
    writer.close()


def _tensors(source: Path, layers: int) -> Iterator[_Tensor]:
    """Yield the checkpoint's tensors, from the headers of its safetensors files.

    The headers are read here because the safetensors package cannot hand bfloat16 to numpy.
    """
    names = gguf.get_tensor_name_map(_ARCHITECTURE, layers)
    for path in sorted(source.glob("*.safetensors")):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        for key, entry in header.items():
            name = names.get_name(key, try_suffixes=(".weight",))
            if name is None or entry["dtype"] != "BF16":
                raise ValueError(f"{key} is not a bfloat16 tensor of SmolLM3")
            yield _Tensor(name, path, start + entry["data_offsets"][0], tuple(entry["shape"]))


def _quantised(tensor: _Tensor, head_size: int) -> Iterator[NDArray[Any]]:
    width, count = tensor.shape[-1], math.prod(tensor.shape)
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        for start in range(0, count, _ROWS_PER_BATCH * width):
            halves = np.fromfile(file, "<u2", min(_ROWS_PER_BATCH * width, count - start))
            # A bfloat16 is the upper half of a float32.
            rows = (halves.astype(np.uint32) << 16).view(np.float32).reshape(-1, width)
            if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
                # Transformers rotates the two halves of a head; llama.cpp, neighbouring pairs.
                rows = rows.reshape(-1, 2, head_size // 2, width).swapaxes(1, 2).reshape(-1, width)
            yield gguf.quantize(rows, tensor.quantisation)


def _add_dimensions(writer: gguf.GGUFWriter, config: dict[str, Any], head_size: int) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)


def _add_tokenizer(
    writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]
) -> None:
    kind = gguf.TokenType
    tokens = {number: (text, kind.NORMAL) for text, number in tokenizer["model"]["vocab"].items()}
    for added in tokenizer["added_tokens"]:
        # The engine drops control tokens from a reply, and must see <tool_call> there.
        visibility = kind.CONTROL if added["special"] else kind.USER_DEFINED
        tokens[added["id"]] = (added["content"], visibility)
    texts, kinds = zip(*(tokens[number] for number in range(config["vocab_size"])), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
