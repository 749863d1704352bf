"""Add an `embedding` to each item, made from its title with a small public model.

python embed_titles.py items.csv items.parquet [COLUMN]

The model, all-MiniLM-L6-v2 (Apache 2.0, about 90 MB, English), is downloaded from Hugging Face once.
"""

import sys

import numpy as np
import onnxruntime
import polars as pl
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"


def embed(texts: list[str]) -> np.ndarray:
    """One vector for each text: the sum of its tokens' vectors. An empty text gets zeros, which mean none."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    vectors = []
    for start in range(0, len(texts), 32):
        encoded = tokenizer.encode_batch(texts[start : start + 32], padding=Padding())
        ids, mask = (
            np.array([each.ids for each in encoded]),
            np.array([each.attention_mask for each in encoded]),
        )
        tokens = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        vectors.append((tokens * mask[:, :, None]).sum(axis=1, dtype=np.float32))
    return np.concatenate(vectors) * np.array([bool(text.strip()) for text in texts])[:, None]


if __name__ == "__main__":
    source, target, column = (*sys.argv[1:], "title")[:3]
    items = pl.read_csv(source, infer_schema=False)
    items.with_columns(embedding=embed(items[column].fill_null("").to_list())).write_parquet(target)
