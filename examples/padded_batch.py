"""Project a left-padded batch by its tokenizer's attention mask, skipping the padding."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import slantile as st

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Hello!",
    "Name three rivers that flow through more than one country, and say where each one ends.",
    "What is a prime number?",
    "Translate 'good morning' into French, German and Spanish.",
]


@torch.inference_mode()
def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).model
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    valid = batch.attention_mask.bool()
    for row in valid:
        print("".join("#" if token else "." for token in row))

    hidden = model.embed_tokens(batch.input_ids)  # [B, M, K]
    hidden[~valid] = torch.nan  # padding is never read
    weight = model.layers[0].mlp.up_proj.weight.T  # [K, N], for all entries

    projected = st.masked_bmm(hidden, weight, mask=batch.attention_mask)

    assert not projected[~valid].any()
    for entry, rows in enumerate(valid):
        assert torch.equal(projected[entry, rows], st.matmul(hidden[entry, rows], weight))
    print(f"multiplied {int(valid.sum())} of {valid.numel()} rows; the others are zero")
    print("each prompt's rows are identical to matmul on that prompt alone")


if __name__ == "__main__":
    main()
