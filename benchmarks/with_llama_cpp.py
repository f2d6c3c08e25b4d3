"""llama.cpp on a GGUF made from the checkpoint. It decodes random tokens, so only its speed counts."""

import json
import subprocess
from pathlib import Path

from tolk_mlir.settings import usable_cores

KINDS = ("BF16", "F16", "Q8_0", "Q4_0")


def write_gguf(checkpoint, path):
    """In f32, which holds the checkpoint exactly, and without a tokenizer."""
    import gguf
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint).float()
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(programs, source, kind, tokens):
    """`programs` is the folder that has llama-quantize and llama-bench."""
    target = source.with_stem(kind)
    subprocess.run([Path(programs, "llama-quantize"), source, target, kind], check=True, capture_output=True)
    options = f"-p 0 -n {tokens} -r 3 -t {usable_cores()} -o json".split()
    command = [Path(programs, "llama-bench"), "-m", target, *options]
    (row,) = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return max(row["samples_ts"])
