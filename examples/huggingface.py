"""An ordinary Hugging Face fine-tune: python huggingface.py --lr 5e-4

It teaches all-MiniLM-L6-v2 (Sentence Transformers, Apache-2.0) which of Python's modules a docstring is from.
"""

import argparse
import inspect
import math
import operator
import os
import random
import statistics

from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

MODULES = [math, operator, os, statistics]


def load_data(tokenizer):
    labels = {
        function.__doc__.strip(): label
        for label, module in enumerate(MODULES)
        for name, function in inspect.getmembers(module, inspect.isroutine)
        if function.__doc__ and not name.startswith("_")
    }
    rows = [
        {**tokenizer(text, truncation=True, max_length=24), "label": label} for text, label in labels.items()
    ]
    random.Random(0).shuffle(rows)
    return rows[64:], rows[:64]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--lr", type=float, default=5e-4)
    parser.add_argument("--unfrozen", type=int, default=1, help="how many of the last layers learn")
    parser.add_argument("--steps", type=int, default=48)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=len(MODULES))
    model.bert.embeddings.requires_grad_(False)
    model.bert.encoder.layer[: -args.unfrozen].requires_grad_(False)
    train, validation = load_data(tokenizer)
    settings = TrainingArguments(
        "output",
        learning_rate=args.lr,
        max_steps=args.steps,
        per_device_train_batch_size=8,
        per_device_eval_batch_size=64,
        eval_strategy="steps",
        eval_steps=8,
        save_strategy="no",
    )
    Trainer(model, settings, train_dataset=train, eval_dataset=validation, processing_class=tokenizer).train()


if __name__ == "__main__":
    main()
