"""A GPT-2 as one GGUF file, for llama.cpp and ollama. (llama.cpp's own converter refuses any learned tokenizer.)"""

from contextlib import closing
from pathlib import Path

import gguf
import torch

from gptlet.errors import require
from gptlet.model.gpt import GPT
from gptlet.run.weights import gpt2_activation, named_weights
from gptlet.terminal import note
from gptlet.toolbox.chat.template import chat_template
from gptlet.toolbox.models.tokenizer import FullTokenizer

CONTEXT_STEP = 256  # llama.cpp rounds every context up to a multiple of this, and reads that many positions


def write_gguf(model: GPT, tokenizer: FullTokenizer, path: Path, half: bool) -> None:
    config = model.config
    weights = named_weights(model)
    activation = gpt2_activation(model, weights)
    require(activation, "this is an edited model, and llama.cpp would run it as GPT-2. Export it to a folder instead.")
    wpe = weights["wpe.weight"]  # The positions past the context are the last one again.
    weights["wpe.weight"] = torch.cat([wpe, wpe[-1:].expand(-len(wpe) % CONTEXT_STEP, -1)])
    context = len(weights["wpe.weight"])
    if context > config.context:
        note(f"llama.cpp can go on to {context:,} tokens, but its text is worse past the model's {config.context:,}.")

    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(context)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16 if half else gguf.LlamaFileType.ALL_F32)
    _add_tokenizer(writer, tokenizer, config.vocab_size)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer)
    for key, weight in weights.items():
        name = names.get_name(f"transformer.{key}", try_suffixes=(".weight", ".bias"))
        assert name
        is_half = half and weight.ndim == 2 and key != "wpe.weight"  # llama.cpp wants the rest in float32
        writer.add_tensor(name, (weight.half() if is_half else weight.float()).numpy())
    with closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_tokenizer(writer: gguf.GGUFWriter, tokenizer: FullTokenizer, vocab_size: int) -> None:
    def kind(token: str) -> gguf.TokenType:
        if token in tokenizer.added:
            return gguf.TokenType.CONTROL if tokenizer.added[token].get("special") else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL if token in tokenizer.vocab else gguf.TokenType.UNUSED

    spelled = {index: token for token, index in tokenizer.vocab.items()}
    tokens = [spelled.get(index, f"[UNUSED{index}]") for index in range(vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([kind(token) for token in tokens])
    # llama.cpp insists on one merge at least. This one can never apply.
    writer.add_token_merges([" ".join(pair) for pair in tokenizer.merges] or ["<none> <none>"])

    stops = [stop for stop in tokenizer.end_ids() if 0 <= stop < vocab_size] or [tokenizer.eot]
    writer.add_bos_token_id(tokenizer.start_ids()[0])
    writer.add_eos_token_id(stops[0])
    if len(stops) > 1:
        writer.add_eot_token_id(stops[1])
    writer.add_add_bos_token(bool(tokenizer.before) and tokenizer.form != "pairs")
    writer.add_add_eos_token(tokenizer.after == stops[:1] and tokenizer.form != "pairs")
    if tokenizer.form == "pairs":
        writer.add_chat_template(chat_template(tokenizer.system))

    strips = any(token[name] for token in tokenizer.added.values() for name in ("lstrip", "rstrip", "single_word"))
    fits = not (strips or tokenizer.add_prefix_space) and len(tokenizer.before) <= 1 and len(stops) <= 2
    require(fits, "GGUF cannot add or strip spaces, or hold this many start or end tokens. Export to a folder instead.")
